"""Environments, package sources, apt and setup, with small real wheels."""

import base64
import dataclasses
import functools
import http.server
import os
import shutil
import subprocess
import threading

import pytest
import uv

from podlaunch.deploy import pipconfig, sources
from podlaunch.deploy import uv as pinned_uv
from support.waiting import require, wait_for
from support.wheels import make_wheel

SHOW = "import tinylib; tell(f\"{os.environ['LAUNCH_RUN']}-{WORKER}\", [tinylib.VERSION, sys.prefix])"


@pytest.fixture
def wheels(launch):
    """A find-links folder, and a cache that no other test shares."""
    folder = launch.root / "my wheels"
    folder.mkdir()
    launch.env |= {"PIP_FIND_LINKS": folder.as_uri(), "LAUNCH_CACHE": str(launch.root / "cache")}
    return folder


def environment(launch, lock, preferred=None, wants=""):
    launch.write("env/lock.txt", lock)
    launch.write(
        "env/wants.toml", f'imports = ["tinylib"]\n{wants}' + '[preferred]\nwants = ["tinylib"]\n' * bool(preferred)
    )
    if preferred:
        launch.write("env/lock-preferred.txt", preferred)
    launch.job(SHOW, environment="env")


def versions(launch, run):
    return [launch.heard(f"{run}-{worker}")[0] for worker in (0, 1)]


def test_requirements_are_locked_once_and_a_second_run_installs_nothing(launch, wheels):
    make_wheel(wheels, "tinylib", "1.0")
    make_wheel(wheels, "tinyapp", "1.0", requires=["tinylib"])
    launch.job(SHOW, requirements=["tinyapp"])
    assert "Installing the minimal environment" in launch("run").stderr
    assert "tinylib==1.0 \\\n    --hash=sha256:" in (launch.results() / "store/lock.txt").read_text()
    make_wheel(wheels, "tinylib", "2.0")
    second = launch("run").stderr
    assert "Installing" not in second and "Locking" not in second
    assert versions(launch, "r") == versions(launch, "r-2") == ["1.0", "1.0"]
    assert "tinylib>=3" in launch("run", "--set", "requirements=[tinylib>=3]", expect=2).stderr


def test_a_requirements_file_and_a_uv_lock_are_environments(launch, wheels):
    make_wheel(wheels, "tinylib", "1.0"), make_wheel(wheels, "tinylib", "2.0")
    launch.write("base.txt", "tinylib<2  # older\n")
    launch.write("requirements.txt", "-r base.txt\n")
    launch.job(SHOW, environment="requirements.txt", engine=None)
    launch("run")
    launch.write(
        "pyproject.toml", '[project]\nname="p"\nversion="0"\nrequires-python=">=3.11"\ndependencies=["tinylib"]\n'
    )
    lock = [uv.find_uv_bin(), "lock", "-q", "--no-index", "--no-cache", "--find-links", wheels]
    subprocess.run(lock, cwd=launch.folder, check=True)
    launch("run", "--set", "environment=uv.lock")
    assert (versions(launch, "r"), versions(launch, "r-2")) == (["1.0"] * 2, ["2.0"] * 2)


@pytest.mark.heavy
def test_a_package_that_fails_its_hash_or_its_import_is_never_used(launch, wheels):
    environment(launch, make_wheel(wheels, "tinylib", "1.0"))
    make_wheel(wheels, "tinylib", "1.0", source="# changed")
    assert "ash mismatch" in launch("run", expect=1).stderr
    environment(launch, make_wheel(wheels, "tinylib", "2.0", source="import absent"))
    assert "do not import" in launch("run", expect=1).stderr
    assert not list((launch.root / "cache/environments").glob("env-*/")) and not list(launch.signals.iterdir())


@pytest.mark.heavy
def test_an_interrupted_or_altered_environment_is_built_again(launch, wheels):
    waits = f"import os,time\nopen({str(launch.signals / 'importing')!r},'w').close()\n"
    waits += f"while not os.path.exists({str(launch.signals / 'go')!r}): time.sleep(0.02)\n"
    environment(launch, make_wheel(wheels, "tinylib", "1.0", source=waits))
    launch("run", "-d")
    wait_for((launch.signals / "importing").exists)
    launch.processes("podlaunch.runs.controller")[0].suspend()  # so that nobody tidies up, as in a power cut
    for victim in ("zlib.decompress", "importlib.import_module", "podlaunch.runs.controller"):
        launch.kill(victim)
    launch.allow("go")
    assert launch("attach").stderr.count("Installing the env environment") == 2
    (installed,) = (launch.root / "cache/environments").glob("env-*/lib/*/site-packages/tinylib-1.0.dist-info")
    installed.rename(installed.with_name("tinylib-1.1.dist-info"))
    assert "Installing the env environment" in launch("run").stderr
    assert installed.exists()


@pytest.mark.heavy
def test_the_preferred_build_is_used_only_when_it_can_be_had(launch, wheels):
    preferred = make_wheel(launch.root / "elsewhere", "tinylib", "1.0+cpu")
    environment(launch, make_wheel(wheels, "tinylib", "1.0"), preferred)
    assert "not every host can get tinylib==1.0+cpu" in launch("run").stderr
    environment(launch, make_wheel(wheels, "tinylib", "2.0"), make_wheel(wheels, "tinylib", "2.0+cpu"))
    launch("run")
    assert (versions(launch, "r"), versions(launch, "r-2")) == (["1.0"] * 2, ["2.0+cpu"] * 2)


@pytest.mark.heavy
def test_one_host_without_the_preferred_build_decides_for_all(launch, site, wheels):
    servers = site.adopt_new()
    environment(launch, make_wheel(wheels, "tinylib", "1.0"), make_wheel(launch.root / "one", "tinylib", "1.0+cpu"))
    (servers[0].home / ".config/uv").mkdir(parents=True)
    shutil.move(launch.root / "one", servers[0].home / "own")
    (servers[0].home / ".config/uv/uv.toml").write_text(f'[[index]]\nurl = "{servers[0].home}/own"\nformat = "flat"\n')
    launch("run", "--stack", "site")
    assert [len(list(server.home.glob(".cache/podlaunch/environments/trial-*/"))) for server in servers] == [1, 0]
    assert versions(launch, "r") == ["1.0", "1.0"]
    for worker, server in enumerate(servers):
        assert launch.heard(f"r-{worker}")[1].startswith(str(server.home))
        brought = subprocess.check_output([next(server.home.glob(".cache/podlaunch/uv-*/uv")), "--version"], text=True)
        assert brought.split()[1] == pinned_uv.version()


@pytest.mark.heavy
def test_a_private_index_is_reached_through_pips_proxy_and_its_password_is_not_stored(launch, wheels):
    make_wheel(launch.root / "served/simple/tinylib", "tinylib", "1.0")
    password = os.urandom(8).hex()

    class Proxy(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{password}".encode()).decode():
                return self.send_error(401)
            self.path = self.path.removeprefix("http://127.0.0.1:9")
            return super().send_head()

    launch.job("pass")
    launch("run", "--name", "agent-only")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Proxy, directory=launch.root / "served")
    ) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        config = launch.root / "pip.conf"
        config.write_text(
            f"[global]\nindex-url = http://me:{password}@127.0.0.1:9/simple\nproxy = http://127.0.0.1:{proxy.server_port}\n"
        )
        launch.job(SHOW, requirements=["tinylib"])
        launch.env = {name: value for name, value in launch.env.items() if name.lower() != "no_proxy"}
        done = launch("run", env={"PIP_CONFIG_FILE": str(config)})
        proxy.shutdown()
    assert versions(launch, "r") == ["1.0", "1.0"]
    kept = [path for top in (launch.home, launch.folder) for path in top.rglob("*") if path.is_file()]
    assert password not in done.stderr and not [path for path in kept if password.encode() in path.read_bytes()]


@pytest.mark.heavy
def test_wheels_and_certificates_are_sent_to_a_host_that_cannot_see_them(launch, site, wheels, monkeypatch):
    from podlaunch.provision import stacks
    from podlaunch.ssh.remote import Remote
    from podlaunch.ssh.session import Session
    from podlaunch_payload.helper import filesystem

    class Elsewhere(Remote):
        """Hosts here share this machine's disk, so the one question about that is answered for them."""

        def call(self, operation, *args, **kwargs):
            return None if operation is filesystem.kind_of else super().call(operation, *args, **kwargs)

    (server,) = site.adopt_new(1)
    lock = make_wheel(wheels, "tinylib", "1.0") + make_wheel(launch.root / "index/other", "other", "2.0")
    make_wheel(wheels, "tinylib", "9.0")
    cert = launch.write("corporate.pem", "certificate")
    given = pipconfig.PackageSources(
        index=(launch.root / "index").as_uri(), find_links=[wheels.as_uri()], cert=str(cert)
    )
    with monkeypatch.context() as patch:
        patch.setenv("LAUNCH_HOME", str(launch.home))
        with Session() as session:
            there = sources.sources_on(Elsewhere(session, stacks.describe("site"), 0), given, lock, print)
    sent = server.home / ".cache/podlaunch/package-sources/packages"
    assert sorted(os.listdir(sent)) == ["other-2.0-py3-none-any.whl", "tinylib-1.0-py3-none-any.whl"]
    assert dataclasses.replace(there, cert=None) == pipconfig.PackageSources(find_links=[sent.as_uri()], no_index=True)
    assert there.cert.startswith(str(server.home)) and pipconfig.Path(there.cert).read_text() == "certificate"


@pytest.mark.slow
def test_uv_for_another_platform_comes_from_the_locked_wheel(here, monkeypatch):
    monkeypatch.setenv("LAUNCH_CACHE", str(here / "cache"))
    binary = pinned_uv.binary_for(
        "linux-aarch64" if os.uname().machine != "aarch64" else "linux-x86_64", pipconfig.read_sources()
    )
    assert binary.read_bytes()[:4] == b"\x7fELF"
    assert binary.read_bytes()[18] == (0xB7 if os.uname().machine != "aarch64" else 0x3E)


def test_setup_runs_once_per_host_until_it_changes_and_a_failure_is_shown(launch):
    launch.write("prepare.sh", 'echo "$LAUNCH_WORKER $(command -v python)" >> "$SIGNALS/ran"\n')
    launch.job("pass", setup="./prepare.sh")
    launch("run"), launch("run")
    ran = sorted((launch.signals / "ran").read_text().splitlines())
    assert [line[0] for line in ran] == ["0", "1"] and all("/environments/minimal-" in line for line in ran)
    launch.write("prepare.sh", "echo Downloaded 3 of 4 shards; exit 4\n")  # uv prints such lines too
    for _ in range(2):
        said = launch("run", expect=1).stderr
        assert "setup exited with code 4 on worker 0 (local-0):\n    Downloaded 3 of 4 shards\n" in said


def test_local_only_checks_apt(launch):
    require("dpkg-query")
    launch.job("pass", apt=["dpkg", "podlaunch-absent"])
    assert "sudo apt-get install podlaunch-absent`" in launch("run", expect=2).stderr


@pytest.mark.heavy
def test_apt_waits_for_the_lock_and_installs_once(launch, site):
    tools = {
        "dpkg-query": '[ -e "$HOME/installed" ] && printf installed',
        "sudo": 'shift; exec "$@"',
        "apt-get": """
            echo "$*" >> "$HOME/apt-calls"
            [ -e "$HOME/waited" ] || { touch "$HOME/waited"; echo "E: Could not get lock" >&2; exit 100; }
            case "$*" in *install*) touch "$HOME/installed";; esac
        """,
    }
    for name, script in tools.items():
        launch.write(f"../tools/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    (server,) = site.adopt_new(1, path=f"{launch.root}/tools:/usr/bin:/bin")
    launch.job("pass", apt=["podlaunch-stand-in"])
    assert "apt's lock" in launch("run", "--stack", "site").stderr
    launch("run", "--stack", "site")
    assert [call.split()[-1] for call in (server.home / "apt-calls").read_text().splitlines()] == [
        *("update", "update", "podlaunch-stand-in")
    ]
