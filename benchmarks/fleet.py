"""OpenSSH hosts on loopback, each also behind a relay and behind a jump host, with one ssh_config for all tools."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROUND_TRIP = 0.1
# The first hosts have a server and a home each. One server listens on 16 addresses at most.
SEPARATE, _SHARING = 8, 16
# The fastest settings that OpenSSH has. Its default key exchange costs several times as much.
_CLIENT = """
  User {user}
  IdentityFile {folder}/id
  IdentitiesOnly yes
  UserKnownHostsFile {folder}/known_hosts
  HostKeyAlias fleet
  BatchMode yes
  KexAlgorithms curve25519-sha256
  Ciphers aes128-gcm@openssh.com
  GSSAPIAuthentication no
  IPQoS none
"""


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Fleet(contextlib.ExitStack):
    """The benchmark's hosts. Host K is reached directly as `near-K`, by the relay as `far-K`, and as `behind-K`."""

    def __init__(self, folder: Path, count: int) -> None:
        super().__init__()
        self.folder, self.count = folder, count
        self.port, self.far_port, self._jump_port = (_free_port() for _ in range(3))
        self.config, self.warm_config = folder / "ssh_config", folder / "ssh_config.warm"
        self.env = os.environ | {"LAUNCH_HOME": str(folder / "state"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.launch = str(Path(sys.executable).with_name("launch"))
        self._adopted: set[str] = set()

    def start(self) -> None:
        for name in ("id", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / name], check=True)
        (self.folder / "known_hosts").write_text(f"fleet {(self.folder / 'host_key.pub').read_text()}")
        groups = [range(host, host + 1) for host in range(SEPARATE)]
        groups += [range(first, min(first + _SHARING, self.count)) for first in range(SEPARATE, self.count, _SHARING)]
        for group in groups:  # they stand for separate machines, and so have no limit on logins between them
            self._serve(self.home(group[0]), [f"{self.address(host)}:{self.port}" for host in group], "MaxStartups 512")
        self._serve(self.folder / "jump", [f"127.0.0.1:{self._jump_port}"], "")
        routes = [f"{self.address(host)}:{self.far_port}:{self.port}" for host in range(self.count)]
        command = [sys.executable, "-m", "benchmarks.relay", str(ROUND_TRIP), *routes]
        relay = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert relay.stdout and relay.stdout.readline()
        self._write_configs()
        self.callback(self.cool)

    @staticmethod
    def address(host: int) -> str:
        return f"127.77.{host // 200}.{host % 200 + 1}"

    def home(self, host: int) -> Path:
        return self.folder / f"home-{host}"

    def stack(self, way: str, count: int) -> str:
        """Return the name of a stack of `count` hosts that are reached this way, and adopt them if needed."""
        if (name := f"{way}-{count}") not in self._adopted:
            (hostfile := self.folder / f"{name}.hosts").write_text("\n".join(self.names(way, count)))
            options = ["--hostfile", str(hostfile), "--ssh-config", str(self.config), "--scratch", "scratch"]
            subprocess.run([self.launch, "adopt", name, *options], env=self.env, check=True, stdout=subprocess.DEVNULL)
            self._adopted.add(name)
        return name

    @staticmethod
    def names(way: str, count: int) -> list[str]:
        return [f"{way}-{host}" for host in range(count)]

    def warm_masters(self, names: list[str]) -> None:
        command = ["xargs", "-P8", "-I{}", "ssh", "-n", "-F", str(self.warm_config), "{}", "true"]
        subprocess.run(command, input="\n".join(names), text=True, check=True, stdout=subprocess.DEVNULL)

    def own_processes(self, text: str) -> list[psutil.Process]:
        """Return this benchmark's processes whose command line contains `text`. Its unique folder identifies them."""
        matches = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                line = " ".join(process.cmdline())
                if text in line and f"{self.folder}/" in f"{line} {process.environ().get('LAUNCH_HOME')}":
                    matches.append(process)
        return matches

    def end(self, text: str) -> None:
        for process in (matches := self.own_processes(text)):
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(matches, 0.5)

    def cool(self) -> None:
        """Close podlaunch's pool and OpenSSH's master connections, so that the next command starts cold."""
        self.end("podlaunch.ssh.pool")
        self.end("[mux]")
        for master in self.folder.glob("master-*"):
            master.unlink()

    def _serve(self, home: Path, addresses: list[str], more: str) -> None:
        home.mkdir()
        settings = [f"ListenAddress {address}" for address in addresses]
        settings += [f"HostKey {self.folder}/host_key", f"AuthorizedKeysFile {self.folder}/id.pub", more]
        settings += [f"SetEnv HOME={home} PATH=/usr/local/bin:/usr/bin:/bin", "Subsystem sftp internal-sftp"]
        settings += ["PidFile none", "UsePAM no", "StrictModes no", "PasswordAuthentication no", "PermitUserRC no"]
        config, log = home.with_suffix(".sshd"), home.with_suffix(".log")
        config.write_text("\n".join(settings) + "\n")
        log.touch()
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        server = subprocess.Popen([shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-f", config, "-E", log])
        self.callback(server.wait)
        self.callback(server.terminate)
        while log.read_text().count("listening") < len(addresses):
            if server.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.01)

    def _write_configs(self) -> None:
        hosts = f"Host jump\n  HostName 127.0.0.1\n  Port {self._jump_port}\nHost behind-*\n  ProxyJump jump\n"
        hosts += f"Host far-*\n  Port {self.far_port}\n"
        hosts += "".join(f"Host *-{host}\n  HostName {self.address(host)}\n" for host in range(self.count))
        common = f"{hosts}Host *\n  Port {self.port}{_CLIENT.format(user=getpass.getuser(), folder=self.folder)}"
        self.config.write_text(common)
        self.warm_config.write_text(
            f"{common}  ControlMaster auto\n  ControlPersist 600\n  ControlPath {self.folder}/master-%n\n"
        )
