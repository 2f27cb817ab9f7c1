import base64
import contextlib
import gzip
import json
import shutil
import socketserver
import ssl
import subprocess
import threading
from pathlib import Path

import psutil

from support.lifelike import network
from support.lifelike.images import USER_ID, write
from support.sshd import make_key
from support.waiting import require

_HERE = Path(__file__).parent
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
_STAND_INS = ("systemd-run", "systemctl", "systemd-inhibit", "busctl", "lsblk", "apt-get")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# The host's root is this machine's, so it loses what could reach beyond the namespaces.
_CONFINED = ["setpriv", "--bounding-set=-sys_boot,-sys_time,-sys_module,-sys_rawio,-sys_admin,-mknod,-dac_read_search"]


class LifelikeHost:
    """A host with its own network, processes, users and file system, all of which is in `disk`.

    As in a cloud, it knows only its private address. Its public one is on this machine's loopback.
    """

    def __init__(self, folder, image, address, private_address, port, **hardware):
        self.folder, self.disk, self.image = folder, folder / "disk", image
        self.address, self.private_address, self._port = address, private_address, port
        self.hardware = {"nvme": 0, "gpus": 0, "efa": 0, "chips": 0} | hardware
        # The stand-in clouds ask these of a host.
        self.machine = self.sshd = self
        self.system = {"tags": None}
        self.is_on, self._is_admitted = True, False
        self._servers, self._sessions = [], []
        self._lock = threading.RLock()
        self._install()
        unshare = ["unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]
        self._unshare = subprocess.Popen(
            [*unshare, "bash", _HERE / "init.sh", folder, image.python_prefix],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._unshare.stdout.readline() == "ready\n"
        self.pid = psutil.Process(self._unshare.pid).children()[0].pid
        self.also_listen(address)

    def _install(self):
        disk, user = self.disk, self.image.user
        for name in ("usr", "work", "local/bin", "local/sbin", "usr/sbin"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        folders = "usr proc mnt root opt/python etc/alternatives sys/devices/system dev/shm dev/pts run/sshd run/units"
        for name in [*folders.split(), "var/log", "var/tmp", "tmp", f"home/{user}/.ssh"]:
            (disk / name).mkdir(parents=True)
        for name in ("tmp", "var/tmp"):
            (disk / name).chmod(0o1777)
        links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")}
        links |= {f"dev/{name}": f"/proc/self/fd/{n}" for n, name in enumerate(("stdin", "stdout", "stderr"))}
        for name, target in (links | {"dev/fd": "/proc/self/fd", "dev/ptmx": "pts/ptmx"}).items():
            (disk / name).symlink_to(target)
        shutil.chown(disk / f"home/{user}", USER_ID, USER_ID)

        accounts = [("root", 0, "/root"), (user, USER_ID, f"/home/{user}"), ("sshd", 100, "/run/sshd")]
        write(disk / "etc/passwd", "".join(f"{name}:*:{n}:{n}::{home}:/bin/bash\n" for name, n, home in accounts))
        write(disk / "etc/group", "".join(f"{name}:*:{n}:\n" for name, n, _ in accounts))
        write(disk / "etc/hostname", name := f"ip-{self.private_address.replace('.', '-')}")
        write(disk / "etc/hosts", f"127.0.0.1 localhost\n{self.private_address} {name}\n")
        write(disk / "etc/nsswitch.conf", "hosts: files\n")
        write(disk / "etc/ld.so.conf")
        write(disk / "etc/hardware.json", json.dumps(self.hardware))
        write(disk / _CERTIFICATES[1:], Path(ssl.get_default_verify_paths().cafile or _CERTIFICATES).read_text())

        commands = [f"local/bin/{name}" for name in _STAND_INS] + ["usr/sbin/shutdown"]
        for name in commands + (["local/bin/nvidia-smi"] if self.hardware["gpus"] else []):
            write(self.folder / name, f"#!/usr/bin/python3 -IS\n{(_HERE / 'system.py').read_text()}")
            (self.folder / name).chmod(0o755)

        variables = {"https_proxy": f"http://127.0.0.1:{network.PROXY_PORT}", "SSL_CERT_FILE": _CERTIFICATES}
        variables |= {"PATH": _PATH, **self.image.add_hardware(self.folder, self.hardware)}
        make_key(disk / "etc/host_key")
        settings = ["HostKey /etc/host_key", "UsePAM no", "PasswordAuthentication no", "StrictModes no"]
        settings.append("SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()))
        write(disk / "etc/sshd_config", "\n".join([*settings, ""]))

    def _entering(self, *command):
        return ["nsenter", "--target", str(self.pid), "--all", "--root", "--wd", *_CONFINED, *command]

    def run(self, *command):
        """Runs a command on the host as root, and returns its output."""
        done = subprocess.run(
            self._entering(*command), env={"PATH": _PATH}, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0 or not self.is_on, done.stdout + done.stderr
        return done.stdout

    def serve(self, server):
        """Serves until the host is powered off."""
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()

    def also_listen(self, address):
        host = self

        class Login(socketserver.BaseRequestHandler):
            def handle(self):
                if session := host._start_sshd(self.request):
                    session.wait()

        self.serve(network.Server((address, self._port), Login))

    def _start_sshd(self, connection):
        with self._lock:
            if not (self.is_on and self._is_admitted):
                return None
            command = self._entering(require("sshd"), "-i", "-f", "/etc/sshd_config", "-E", "/var/log/sshd.log")
            self._sessions.append(subprocess.Popen(command, env={"PATH": _PATH}, stdin=connection, stdout=connection))
            return self._sessions[-1]

    def let_in(self, is_admitted):
        self._is_admitted = is_admitted

    @property
    def host_key(self):
        return " ".join((self.disk / "etc/host_key.pub").read_text().split()[:2])

    def authorize(self, keys):
        write(self.disk / f"home/{self.image.user}/.ssh/authorized_keys", "".join(f"{key}\n" for key in keys))

    def set(self, **changes):
        self.system |= changes

    def tick(self):
        """Fires systemd's timers."""
        for timer in self.disk.glob("run/units/*.timer"):
            self.run(*json.loads(timer.read_text()))

    def boot(self, script):
        write(self.disk / "root/startup-script", script)
        self.run("systemd-run", "--unit", "google-startup-scripts", "bash", "/root/startup-script")

    def boot_with_user_data(self, user_data):
        """As cloud-init does: it writes the files, then runs the per-boot scripts."""
        for file in json.loads(base64.b64decode(user_data).partition(b"\n")[2])["write_files"]:
            path = Path(f"/proc/{self.pid}/root{file['path']}")
            write(path, gzip.decompress(base64.b64decode(file["content"])).decode())
            path.chmod(int(file["permissions"], 8))
        self.run("run-parts", "/var/lib/cloud/scripts/per-boot")

    def hasten_watchdog(self, **settings):
        """Restarts the watchdog with times that a test can wait for."""
        path = self.disk / "var/lib/podlaunch/watchdog.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        self.run("systemctl", "restart", "podlaunch-watchdog")

    def power_off(self):
        """The end of process 1 kills every other in its namespace."""
        with self._lock:
            if not self.is_on:
                return
            self.is_on = False
        with contextlib.suppress(BrokenPipeError):
            self._unshare.communicate()
        for session in self._sessions:
            session.wait()
        for server in self._servers:
            server.shutdown()
            server.server_close()
