import ipaddress
import itertools
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "false"

import grpc
from pulumi.runtime.proto import provider_pb2_grpc
from werkzeug import Response
from werkzeug.serving import make_server

from support.clouds.amazon import Amazon
from support.clouds.faults import Faults
from support.clouds.google import PROJECT, Google
from support.clouds.host import CloudHost
from support.clouds.metadata import Metadata
from support.clouds.provider import Provider
from support.clouds.storage import Storage
from support.sshd import free_port

logging.getLogger("werkzeug").setLevel(logging.ERROR)
_GOOGLE_SERVICES = ("TPU", "STORAGE", "IAM", "COMPUTE", "OSLOGIN", "OPENIDCONNECT", "SERVICEUSAGE")


class World:
    """Both clouds, on loopback. `address` is where they see the laptop, and their firewalls heed it."""

    def __init__(self, folder):
        self.folder = folder
        self.address = "203.0.113.7"
        self.port = free_port()
        self.lock = threading.RLock()
        self.faults = Faults()
        self.provider, self.google, self.amazon = Provider(self), Google(self), Amazon(self)
        self.storage, self.metadata = Storage(self), Metadata()
        self.on_new_host = lambda host: None
        self.hosts = []
        self._numbers = itertools.count(2)
        self._boots = []
        self._threads = ThreadPoolExecutor(32)
        apps = {"aws": self.amazon, "google": self.google, "address": self._tell_address, "metadata": self.metadata}
        self._servers = {name: make_server("127.0.0.1", 0, app, threaded=True) for name, app in apps.items()}
        self.urls = {name: f"http://127.0.0.1:{server.port}" for name, server in self._servers.items()}
        for server in self._servers.values():
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._grpc = grpc.server(self._threads)
        provider_pb2_grpc.add_ResourceProviderServicer_to_server(self.provider, self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self.plugins = folder / "plugins"
        self.plugins.mkdir(parents=True)
        for name in ("aws", "gcp"):
            # A plugin says where it listens, and lives as long as the engine holds its input open.
            (self.plugins / f"pulumi-resource-{name}").write_text(f"#!/bin/sh\necho {port}\nread -r _\n")
            (self.plugins / f"pulumi-resource-{name}").chmod(0o755)
        self.variables = {
            "AWS_ENDPOINT_URL": self.urls["aws"],
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "GOOGLE_PROJECT": PROJECT,
            "GOOGLE_OAUTH_ACCESS_TOKEN": "made-up-token",
            **{f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service}": self.urls["google"] for service in _GOOGLE_SERVICES},
            "LAUNCH_ADDRESS_URL": self.urls["address"],
            "LAUNCH_METADATA_URL": self.urls["metadata"],
            "LAUNCH_RETRY_SECONDS": "0.1",
            "GOGC": "800",  # Pulumi and OpenTofu are written in Go, and start faster if they collect garbage less often
        }

    def _tell_address(self, environ, start_response):
        return Response(self.address)(environ, start_response)

    def new_address(self):
        return f"127.{self.port // 256}.{self.port % 256}.{next(self._numbers)}"

    def new_host(self, **hardware):
        address = self.new_address()
        host = CloudHost(self.folder / address, address, self.port, **hardware)
        self.hosts.append(host)
        self.on_new_host(host)
        return host

    def boot(self, host, prepare):
        """In the background, since a cloud reports a host before it is ready."""
        self._boots.append(self._threads.submit(lambda: self.faults.meet("boot", "") or prepare(host.machine)))

    def start_watchdogs(self, **settings):
        """As systemd would, but with times that a test can wait for. An instance that shuts down is terminated."""
        for name, host in self.amazon.hosts.items():
            host.machine.shut_down_by(self.urls["aws"], name)
        for host in self.live_hosts():
            host.start_watchdog({"tick": 0.2, "grace": 3600, "after_run": 2, "port": self.port} | settings)

    def live_hosts(self):
        return [host for host in self.hosts if host.is_on]

    def move_laptop(self, address):
        self.address = address
        self.enforce_firewalls()

    def enforce_firewalls(self):
        def is_within(ranges):
            return any(ipaddress.ip_address(self.address) in ipaddress.ip_network(each) for each in ranges)

        with self.lock:
            for name, host in list(self.amazon.hosts.items()):
                host.let_in(self.amazon.admits(name, is_within))
            for path, hosts in list(self.google.hosts.items()):
                for host in hosts:
                    host.let_in(self.google.admits(path, is_within))

    def close(self):
        self.faults.clear()
        self._grpc.stop(0).wait()
        self._threads.shutdown()
        for server in self._servers.values():
            server.shutdown()
            server.server_close()
        for host in self.hosts:
            host.power_off()
        for boot in self._boots:
            boot.result()
