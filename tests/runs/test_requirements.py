"""Requirements files are read as pip reads them, and take effect on hosts. Indexes and repositories are on loopback."""

import os
import platform
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import uv
from pip._internal.req import req_file

from podlaunch.deploy import locks, requirements, resolving
from podlaunch.deploy.environment_request import read_environment
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.errors import InputError
from podlaunch.progress import ignore
from support import wheels
from support.package_server import PASSWORD, commit
from support.wheels import make_wheel

# A build backend that needs no index. The wheel's module says what settings it was built with.
BACKEND = """
import pathlib, wheels
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, version, *needs = pathlib.Path("about").read_text().splitlines()
    wheels.make_wheel(pathlib.Path(folder), name, version, needs, f"BUILT = {config_settings or {}!r}")
    return f"{name}-{version}-py3-none-any.whl"
"""


def make_project(folder, name, version="1", needs=()):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]\n')
    (folder / "backend.py").write_text(BACKEND)
    (folder / "wheels.py").write_text(Path(wheels.__file__).read_text())
    (folder / "about").write_text("\n".join([name, version, *needs]))
    return folder


def make_sdist(folder, name, version):
    project = make_project(folder.parent / f"source-of-{name}", name, version)
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
        archive.add(project, f"{name}-{version}")


@pytest.fixture
def lock(here, monkeypatch):
    """Locks a requirements file for this machine, with no source of packages but those that the file names."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    (here.parent / "empty").mkdir()
    monkeypatch.setenv("PIP_INDEX_URL", (here.parent / "empty").as_uri())
    monkeypatch.setenv("LAUNCH_CACHE", str(here.parent / "cache"))

    def run(content):
        (here / "requirements.txt").write_text(content)
        system = HostSystem(f"linux-{platform.machine().replace('arm64', 'aarch64')}", (2, 35))
        wanted = read_environment(str(here / "requirements.txt"), system.platform)
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        made = resolving.resolve(wanted, wanted.variants[0], python, system, [], ignore)
        return {pin.name: pin for pin in locks.parse(made)}

    return run


@pytest.mark.heavy
def test_every_kind_of_line_is_installed_on_hosts_and_no_password_is_stored(launch, site, serve):
    served, plain, secure = launch.root / "served", serve(), serve(secure=True)
    commit(make_project(served / "private/tools", "tools", "1", ["indexed"]), "v1")
    commit(make_project(served / "private/tools", "tools", "2"), "v2")
    commit(make_project(launch.root / "repository/inner", "inner").parent, "v1")
    make_wheel(served / "private/simple/indexed", "indexed", "1")
    make_wheel(served / "links", "linked", "1"), make_wheel(served / "links", "linked", "2rc1")
    make_wheel(served / "links", "rebuilt", "1"), make_sdist(served / "links", "rebuilt", "1")
    make_sdist(served / "archives", "archived", "1")
    make_wheel(launch.folder / "wheels", "vendored", "1")
    make_project(launch.folder / "lib", "mine")
    (make_project(launch.folder / "native", "native") / "kernel.c").touch()
    launch.write(
        "requirements.txt",
        f"""
        --index-url http://me:${{TOKEN}}@{plain}/private/simple
        --trusted-host {secure} -f https://{secure}/links/  # its certificate is self-signed
        --pre
        --no-binary rebuilt
        git+http://me:${{TOKEN}}@{plain}/private/tools/.git@v1#egg=tools
        git+{(launch.root / "repository").as_uri()}@v1#subdirectory=inner
        http://{plain}/archives/archived-1.tar.gz
        linked
        rebuilt \\
            --config-settings speed=high
        wheels/vendored-1-py3-none-any.whl
        -e ./lib
        ./native
        """,
    )
    names = ["tools", "inner", "indexed", "archived", "linked", "rebuilt", "vendored", "mine", "native"]
    show = f"tell('got', [{{name: __import__(name).VERSION for name in {names}}}, __import__('rebuilt').BUILT])"
    launch.job(show, environment="requirements.txt")
    (host,) = site.adopt_new(1)
    launch.env |= {"TOKEN": PASSWORD, "LAUNCH_CACHE": str(launch.root / "cache")}
    done = launch("run", "--stack", "site")
    assert launch.heard("got") == [dict.fromkeys(names, "1") | {"linked": "2rc1"}, {"speed": "high"}]
    assert "requirements.txt:12: -e is not used" in " ".join(done.stderr.split())
    assert list(host.home.glob(".cache/podlaunch/package-sources/*/mine-1-py3-none-any.whl"))
    stored = [*launch.home.rglob("*"), *launch.folder.rglob("*"), *launch.root.glob("cache/locks/*/*")]
    stored += host.home.glob(".cache/podlaunch/environments/*.txt")
    assert not [path for path in stored if path.is_file() and PASSWORD.encode() in path.read_bytes()]


@pytest.mark.heavy
@pytest.mark.long
def test_staging_and_a_uv_lock_bring_urls_and_local_paths_to_the_hosts(launch, serve):
    served, address = launch.root / "served", serve()
    make_wheel(served / "simple/tinylib", "tinylib", "1"), make_wheel(served, "archived", "1")
    make_project(launch.folder / "lib", "mine")
    lines = f"-i http://{address}/simple\ntinylib\nhttp://{address}/archived-1-py3-none-any.whl\n./lib"
    launch.write("requirements.txt", lines)
    launch.job("import mine; tell(os.environ['LAUNCH_RUN'], mine.VERSION)", environment="requirements.txt")
    launch.env["LAUNCH_CACHE"] = str(launch.root / "cache")
    launch("run", "--set", "stage=[environment]")
    assert "http" not in next(launch.root.glob("cache/environments/own-*.txt")).read_text()

    make_project(launch.folder / "lib", "mine", "2")
    project = 'name="p"\nversion="0"\nrequires-python=">=3.11"\ndependencies=["mine"]'
    launch.write("pyproject.toml", f'[project]\n{project}\n[tool.uv.sources]\nmine={{path="lib"}}\n')
    subprocess.run([uv.find_uv_bin(), "lock", "-q", "--no-index", "--no-cache"], cwd=launch.folder, check=True)
    launch("run", "--set", "environment=uv.lock")
    assert (launch.heard("r"), launch.heard("r-2")) == ("1", "2")


@pytest.mark.slow
def test_a_files_index_replaces_that_of_pips_settings(lock, serve, tmp_path):
    make_wheel(tmp_path / "empty/tinylib", "tinylib", "9")
    (tmp_path / "empty/tinylib/index.html").write_text('<a href="tinylib-9-py3-none-any.whl">x</a>')
    make_wheel(tmp_path / "served/simple/tinylib", "tinylib", "1")
    assert lock("tinylib")["tinylib"].version == "9"
    index = f"http://{serve()}/simple"
    assert lock(f"-i{index}\ntinylib")["tinylib"].version == "1"
    assert lock(f"--extra-index-url={index}\ntinylib")["tinylib"].version == "9"
    assert lock(f"tinylib --index-url {index}")["tinylib"].version == "1"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("", "2"),
        ("--pre", "3rc1"),
        ("--all-releases tinylib", "3rc1"),
        ("--only-binary=other,tinylib", "1"),
        ("--prefer-binary\nsourceonly", "1"),
        ("-c limits.txt", "1"),
    ],
)
@pytest.mark.slow
def test_options_choose_the_release_as_in_pip(lock, here, option, expected):
    make_wheel(here / "links", "tinylib", "1"), make_wheel(here / "links", "tinylib", "3rc1")
    make_sdist(here / "links", "tinylib", "2"), make_sdist(here / "links", "sourceonly", "1")
    (here / "limits.txt").write_text("tinylib<2")
    assert lock(f"--no-index --find-links links\n{option}\ntinylib")["tinylib"].version == expected


@pytest.mark.parametrize("option", ["--only-binary=:all:", "--prefer-binary"])
@pytest.mark.slow
def test_a_source_that_a_url_names_is_built_even_where_wheels_are_asked_for(lock, here, serve, option):
    make_wheel(here / "links", "tinylib", "1"), make_sdist(here / "links", "tinylib", "2")
    make_sdist(here.parent / "served", "archived", "1")
    pins = lock(f"{option}\n-f links\ntinylib\nhttp://{serve()}/archived-1.tar.gz")
    assert pins["tinylib"].version == "1" and pins["archived"].hashes


@pytest.mark.slow
def test_a_hash_is_kept_beside_lines_that_have_none(lock, here):
    make_wheel(here / "links", "one", "1"), make_wheel(here / "links", "two", "1")
    digest = f"--hash=sha256:{'0' * 64}"
    assert lock(f"-f links\none==1 {digest}\ntwo")["one"].hashes == (digest,)
    with pytest.raises(InputError, match="no --hash for two"):
        lock(f"--require-hashes\none==1 {digest}\ntwo")


@pytest.mark.slow
def test_extras_markers_variables_and_included_urls(lock, here, serve, monkeypatch):
    served, address = here.parent / "served", serve()
    commit(make_project(served / "tools", "tools"), "v1")
    make_wheel(here, "local", "1", ["second; extra == 'x'\nProvides-Extra: x"])
    make_wheel(served, "remote", "1", ["first; extra == 'x'\nProvides-Extra: x"])
    for name in ("first", "second", "third"):
        make_wheel(here / "links", name, "1"), make_wheel(here / "links", name, "2")
    (served / "outer.txt").write_text("-r inner.txt")
    (served / "inner.txt").write_text("third==${THIRD}")
    monkeypatch.setenv("THIRD", "1")
    pins = lock(
        f"-f links\n-r http://{address}/outer.txt\n./local-1-py3-none-any.whl[x]\n"
        f"http://{address}/remote-1-py3-none-any.whl#egg=remote[x]\n"
        f"-e git+http://{address}/tools/.git#egg=tools\n"
        f"git+http://{address}/absent.git#egg=absent; os_name == 'nt'\n"
    )
    assert sorted(pins) == ["first", "local", "remote", "second", "third", "tools"] and pins["third"].version == "1"
    assert re.search(r"/tools/\.git@[0-9a-f]{40}", pins["tools"].url)


@pytest.mark.slow
def test_a_local_project_is_packed_again_only_when_it_changes(lock, here):
    make_project(here, "mine")
    first = lock("-e .")["mine"]
    assert lock("-e .")["mine"] == first
    make_project(here, "mine", "2")
    assert lock("-e .")["mine"].url.endswith("mine-2-py3-none-any.whl")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--no-deps", "unrecognized arguments: --no-deps"),
        ("a=1", "is not a requirement"),
        ("a ; python < 3", "is not a marker"),
        ("./absent", "absent does not exist"),
        ("hg+http://127.0.0.1:9/x", "no other version control"),
        ("git+http://${UNSET_TOKEN}@127.0.0.1:9/x", r"\$\{UNSET_TOKEN\}, which is not set"),
        ("-i http://me:word@127.0.0.1:9/simple", "has a password"),
    ],
)
def test_a_line_that_cannot_work_is_named_with_its_cause(lock, line, expected):
    with pytest.raises(InputError, match=rf"requirements\.txt:2: .*{expected}"):
        lock(f"# first\n{line}")


def test_options_without_effect_are_named(here):
    (here / "r.txt").write_text("--use-feature=fast-deps\n-f absent\na --pre\ngit+http://127.0.0.1:9/Deep_Speed.git@v1")
    wanted = read_environment(str(here / "r.txt"), "linux-x86_64")
    assert [note.split()[1] for note in wanted.notes] == ["--use-feature", "--find-links", "--pre"]
    assert wanted.package_names == {"a", "deep-speed"}


def test_the_options_and_the_lines_are_those_of_pips_own_parser():
    ours = {*requirements.SWITCHES, *requirements.OPTIONS_WITH_VALUE}
    ours |= {alias for aliases in requirements.OPTIONS_WITH_VALUE.values() for alias in aliases}
    pips = [make() for make in (*req_file.SUPPORTED_OPTIONS, *req_file.SUPPORTED_OPTIONS_REQ)]
    assert {name for option in pips for name in str(option).split("/")} <= ours
    content = "a\\\n==1 \\\n  --hash=x # why\n# gone \\\nb#egg=c\n\nd \\\n# end\ne # and \\\nf\ng\\"
    assert locks.logical_lines(content) == list(req_file.preprocess(content))
