import itertools
import os
import subprocess
import threading

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from podlaunch.spec import hardware
from support.clouds.world import World
from support.lifelike import images, network
from support.lifelike.host import LifelikeHost
from support.waiting import require

METADATA_ADDRESS = "169.254.169.254"


def require_namespaces():
    """Skips the test where namespaces cannot be made. Under CI it fails."""
    for program in ("unshare", "nsenter", "setpriv", "ip", "sshd", "curl", "cc"):
        require(program)
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("hosts in namespaces of their own need root")
    for image in (images.TPU_VM, images.DEEP_LEARNING_AMI):
        image.require()


class LifelikeWorld(World):
    """Both stand-in clouds, with lifelike hosts. `downloads` is a uv cache that new hosts start with."""

    def __init__(self, folder):
        super().__init__(folder)
        self.switch = network.Switch()
        self.downloads = None
        self.metadata_requests = []
        self._private_numbers = itertools.count(2)
        del self.variables["LAUNCH_METADATA_URL"]

    def new_host(self, **found):
        image = images.TPU_VM if found.get("chips") else images.DEEP_LEARNING_AMI
        address, private_address = self.new_address(), f"10.130.0.{next(self._private_numbers)}"
        host = LifelikeHost(self.folder / address, image, address, private_address, self.port, **found)
        self.hosts.append(host)
        self.switch.connect(host.pid, private_address)
        for server in network.made_inside(host.pid, lambda: self._servers_for(host)):
            host.serve(server)
        self.on_new_host(host)
        return host

    def boot(self, host, prepare):
        def with_downloads(machine):
            if self.downloads:
                self._give_downloads(host)
            prepare(machine)

        super().boot(host, with_downloads)

    def _servers_for(self, host):
        """The clouds' APIs have the address on a host that they have on the laptop."""
        apis = {"aws": self.amazon, "google": self.google}
        return [
            *(make_server("127.0.0.1", self._servers[name].port, app, threaded=True) for name, app in apis.items()),
            make_server(METADATA_ADDRESS, 80, lambda *call: self._tell_metadata(host, *call), threaded=True),
            network.Server(("127.0.0.1", network.PROXY_PORT), network.Proxy),
        ]

    def _give_downloads(self, host):
        own = host.disk / host.image.scratch[1:] / host.image.user
        (own / "cache").mkdir(parents=True)
        for folder in (own, own / "cache"):
            os.chown(folder, images.USER_ID, images.USER_ID)
        subprocess.run(["cp", "--archive", "--link", self.downloads, own / "cache/uv-cache"], check=True)

    def _tell_metadata(self, host, environ, start_response):
        """Answers what is particular to one host, and leaves the rest to the server that all hosts share."""
        request, answers = Request(environ), {}
        self.metadata_requests.append(request.path)
        if request.path == "/stand-in/power-off":
            threading.Thread(target=self._shut_down, args=(host,)).start()
            answers = {request.path: ""}
        elif host.image is images.TPU_VM and request.headers.get("Metadata-Flavor") == "Google":
            answers = {f"/computeMetadata/v1/instance/{key}": value for key, value in self._of_worker(host).items()}
        elif request.headers.get("X-aws-ec2-metadata-token") == "session" and (tags := host.system["tags"]):
            answers = {f"/latest/meta-data/tags/instance/{name}": value for name, value in tags.items()}
            answers["/latest/meta-data/tags/instance"] = "\n".join(tags)
        app = Response(answers[request.path]) if request.path in answers else self.metadata
        return app(environ, start_response)

    def _of_worker(self, host):
        """The attributes that torch_xla/_internal/tpu.py and jax/_src/clusters/cloud_tpu_cluster.py read."""
        path, workers = next((path, hosts) for path, hosts in list(self.google.hosts.items()) if host in hosts)
        kind, number = self.google.nodes[path].accelerator_type, workers.index(host)
        bounds = f"1,1,{hardware.find_slice(kind).hosts}"
        settings = {"ACCELERATOR_TYPE": kind, "WORKER_ID": number, "HOST_BOUNDS": bounds, "TPU_PROCESS_BOUNDS": bounds}
        settings |= dict.fromkeys(("CHIPS_PER_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"), "2,2,1")
        return {
            "attributes/accelerator-type": kind,
            "attributes/agent-worker-number": str(number),
            "attributes/tpu-env": "".join(f"{name}: '{value}'\n" for name, value in settings.items()),
            "attributes/worker-network-endpoints": ",".join(
                f"unknown:unknown:{worker.private_address}" for worker in workers
            ),
            "network-interfaces/0/ip": host.private_address,
        }

    def _shut_down(self, host):
        """An instance that shuts down stops, unless its template says to terminate it (EC2's
        InstanceInitiatedShutdownBehavior). A TPU's node stays, and bills."""
        host.power_off()
        for name in [name for name, each in list(self.amazon.hosts.items()) if each is host]:
            template = self.provider.resources[self.provider.resources[name].inputs["launchTemplate"]["id"]]
            if template.first_inputs.get("instanceInitiatedShutdownBehavior") == "terminate":
                self.amazon.terminate(name)

    def hasten_watchdogs(self, **settings):
        for host in self.live_hosts():
            host.hasten_watchdog(**{"tick": 0.5, "after_run": 3} | settings)

    def close(self):
        super().close()
        self.switch.close()
