"""Real OpenSSH servers on loopback, their keys, and a TCP relay that can fail."""

import contextlib
import getpass
import os
import socket
import subprocess
import threading

import psutil

from support.waiting import require, wait_for


def make_key(path, passphrase="", kind="ed25519"):
    """Write a key pair, replacing any that is at `path`, and return `path`."""
    for old in (path, path.with_name(path.name + ".pub")):
        old.unlink(missing_ok=True)
    size = ["-b", "2048"] if kind == "rsa" else []  # the default size is slow to generate
    subprocess.run([require("ssh-keygen"), "-q", "-t", kind, *size, "-N", passphrase, "-f", path], check=True)
    return path


def ssh_add(agent, *words):
    subprocess.run(["ssh-add", "-q", *words], env=os.environ | {"SSH_AUTH_SOCK": agent}, check=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Sshd:
    """A real OpenSSH server on loopback, with a home folder and a host key of its own."""

    def __init__(
        self,
        folder,
        login_key,
        force_command=None,
        path=None,
        address="127.0.0.1",
        port=None,
        env=None,
        variables=None,
        more=(),
    ):
        self.env = env
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        self.host_key = make_key(folder / "host_key")
        self.port = port or free_port()
        authorized = f"{login_key}.pub" if login_key else self.home / ".ssh/authorized_keys"
        variables = {"HOME": self.home, **({"PATH": path} if path else {}), **(variables or {})}
        settings = [
            f"ListenAddress {address}:{self.port}",
            f'HostKey "{self.host_key}"',
            f'AuthorizedKeysFile "{authorized}"',
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
            *("PidFile none", "UsePAM no", "StrictModes no", "PasswordAuthentication no", "PermitUserRC no"),
            *([f"ForceCommand {force_command}"] if force_command else []),
            *more,
        ]
        (folder / "sshd_config").write_text("\n".join(settings) + "\n")
        self.start()

    def start(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        log = self.folder / "sshd.log"
        log.write_text("")
        command = [require("sshd"), "-D", "-f", self.folder / "sshd_config", "-E", log]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=self.env)
        wait_for(lambda: "listening" in log.read_text() or self.process.poll() is not None, "sshd")
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        """Kill the server and its sessions, but nothing that they started, as when the network is cut."""
        if self.process.poll() is None:
            server = psutil.Process(self.process.pid)
            for process in (*server.children(recursive=True), server):
                with contextlib.suppress(psutil.Error):
                    if process.name().startswith("sshd"):
                        process.kill()
        self.process.wait()

    def also_listen(self, address):
        self.stop()
        with (self.folder / "sshd_config").open("a") as config:
            config.write(f"ListenAddress {address}:{self.port}\n")
        self.start()

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")


class Relay:
    """Forwards TCP to a local port. It can freeze or cut the link, at once or after a number of bytes."""

    def __init__(self, target_port):
        self.flowing = threading.Event()
        self.flowing.set()
        self.carried = 0
        self.cut_after = self.freeze_after = None
        self._target_port = target_port
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def stop(self):
        self._shut(self._sockets)
        self.flowing.set()
        for each in self._sockets:
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._sockets[0].accept()[0]
                far = socket.create_connection(("127.0.0.1", self._target_port))
                self._sockets += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.flowing.wait():
                target.sendall(data)
                self.carried += len(data)
                if self.freeze_after and self.carried > self.freeze_after:
                    self.freeze_after = None
                    self.flowing.clear()
                if self.cut_after and self.carried > self.cut_after:
                    self.cut_after = None
                    break
        self._shut([source, target])

    @staticmethod
    def _shut(sockets):
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Site:
    """Some OpenSSH hosts, and the ssh_config that names them."""

    def __init__(self, project):
        self.project = project
        self.folder = project.root / "site"
        self.folder.mkdir()
        self.key = make_key(self.folder / "id")
        self.known_hosts = self.folder / "known_hosts"
        self.config = self.folder / "ssh_config"
        self.config.touch()
        self._running = []

    def server(self, key=None, **options):
        self._running.append(Sshd(self.folder / f"server-{len(self._running)}", key or self.key, **options))
        return self._running[-1]

    def relay(self, server):
        self._running.append(Relay(server.port))
        return self._running[-1]

    def name(self, alias, server, **options):
        settings = {
            "HostName": "127.0.0.1",
            "Port": server.port,
            "User": getpass.getuser(),
            "IdentityFile": self.key,
            "UserKnownHostsFile": self.known_hosts,
            **options,
        }
        with self.config.open("a") as config:
            config.write(f"Host {alias}\n" + "".join(f"  {key} {value}\n" for key, value in settings.items()))
        return alias

    def adopt(self, *lines, flags=(), **options):
        """Adopt hosts as the stack `site`. Naming the scratch folder keeps it off this machine's other disks."""
        hostfile = self.project.write("hosts", "\n".join(lines) + "\n")
        words = ("--hostfile", hostfile, "--ssh-config", self.config, "--scratch", "scratch", *flags)
        return self.project("adopt", "site", *words, **options)

    def adopt_new(self, count=2, **options):
        servers = [self.server(**options) for _ in range(count)]
        self.adopt(*(self.name(f"node{index}", server) for index, server in enumerate(servers)))
        return servers

    def close(self):
        for each in self._running:
            each.stop()


def plain_ssh(launch, stack, *words):
    """Run OpenSSH's client with only the configuration from `launch ssh-config`, and return its output."""
    config = launch.root / "own_config"  # ProxyJump fails on a path with a space
    config.write_text(launch("ssh-config", "--stack", stack).stdout)
    command = [require("ssh"), "-n", "-o", "BatchMode=yes", "-F", config, *words]
    done = subprocess.run(command, capture_output=True, text=True, env=launch.env)
    assert done.returncode == 0, done.stderr
    return done.stdout
