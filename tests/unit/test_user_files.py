"""Hostfiles, requirements, pip's settings and ignore files."""

import os

import pytest

from podlaunch.deploy import code, locks, pipconfig
from podlaunch.deploy.environment_request import read_environment
from podlaunch.errors import InputError
from podlaunch.spec.cluster import select_workers
from podlaunch.spec.hostfile import Destination, read_hostfile


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode())
    return root / next(iter(files))


def test_hostfile_forms(here):
    content = "\ufeff# pod\r\na\r\n\r\n me@b:2200\tslots = 8  # note\r\n[::1]:22 address=10.0.0.5\r\nfe80::1\r\n"
    assert [
        (line.destination, line.slots, line.private_address) for line in read_hostfile(write(here, {"h": content}))
    ] == [
        (Destination("a"), None, None),
        (Destination("b", "me", 2200), 8, None),
        (Destination("::1", None, 22), None, "10.0.0.5"),
        (Destination("fe80::1"), None, None),
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("b slot=8", "Did you mean 'slots'"),
        ("b slots=0", "not a count"),
        ("b slots=", "not a count"),
        ("b:99999", "port"),
        ("b c", "unexpected 'c'"),
        ("-oProxyCommand=x", "not a host"),
        ("b;reboot", "not a host"),
        ("a", "already listed"),
    ],
)
def test_bad_hostfile_lines(here, line, expected):
    with pytest.raises(InputError, match=f"h:2: .*{expected}"):
        read_hostfile(write(here, {"h": f"a\n{line}\n"}))


def test_worker_selections():
    assert select_workers("3,0,2-3", 4) == [0, 2, 3]
    for bad in ("4", "2-1", "", "a", "-1", "0-999999999999"):
        with pytest.raises(InputError, match="workers are 0 to 3"):
            select_workers(bad, 4)


def test_requirements_files(here):
    main = "-r more.txt\n--constraint=limits.txt\n--extra-index-url https://index.invalid/x\n"
    main += "a>=1 ; os_name=='posix' # why\n"
    wanted = read_environment(
        str(write(here, {"r.txt": main, "more.txt": "b[x]\n", "limits.txt": "c<2\n"})), "linux-x86_64"
    )
    assert (wanted.unlocked, wanted.constraints) == (["b[x]", "a>=1 ; os_name=='posix'"], ["c<2"])
    assert wanted.source_options == ["--extra-index-url https://index.invalid/x"]
    hashed = read_environment(str(write(here, {"r.txt": "a==1 \\\n  --hash=sha256:00\n"})), "linux-x86_64")
    assert (hashed.unlocked, hashed.variants[0].lock) == ([], "a==1 \\\n    --hash=sha256:00\n")
    for bad in ("-e .", "./local.whl", "-i https://me:word@index.invalid", "-r r.txt"):
        with pytest.raises(InputError, match=r"r\.txt"):
            read_environment(str(write(here, {"r.txt": bad})), "linux-x86_64")


def test_extras_keep_the_base_locks_hashes():
    base = locks.parse("a==1 --hash=sha256:trusted\nb==1 ; os_name=='nt' --hash=sha256:b\nc==1 --hash=sha256:c")
    resolved = locks.parse("a==1 --hash=sha256:other\nb==1 --hash=sha256:b\nd==2 --hash=sha256:d")
    assert [str(pin).split()[::2] for pin in locks.extend(base, resolved)] == [
        [pin, f"--hash=sha256:{digest}"]
        for pin, digest in (("a==1", "trusted"), ("b==1", "b"), ("c==1", "c"), ("d==2", "d"))
    ]


def test_pips_variables_win_over_its_install_section_and_that_over_its_global_one(here, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    config = "[install]\ntimeout = 7.5\n[global]\ntimeout = 1\nindex-url = https://a.invalid\ncert = ca.pem\n"
    config += "find_links =\n  wheels\n  absent\n"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(write(here, {"pip.conf": config, "ca.pem": "", "wheels/x": ""})))
    monkeypatch.setenv("PIP_INDEX_URL", "https://b.invalid")
    given = pipconfig.read_sources().variables
    assert [given[name] for name in ("UV_DEFAULT_INDEX", "UV_HTTP_TIMEOUT", "UV_FIND_LINKS", "SSL_CERT_FILE")] == [
        *("https://b.invalid", "7", (here / "wheels").as_uri(), str(here / "ca.pem"))
    ]


def test_code_follows_gits_rules_and_never_includes_secrets_or_results(here):
    sent = [
        "job/.gitignore",
        "job/.launchignore",
        "job/a.py",
        "job/keep.log",
        "job/pkg/.gitignore",
        "job/pkg/runs/x.py",
    ]
    left = ["job/x.log", "job/big/y", "job/pkg/z.tmp", "job/.env", "job/pkg/.env.local", "job/runs/r/w", "job/notes.md"]
    left += ["job/sub/.git/config", "job/v/pyvenv.cfg", "job/old/.launch-results", "job/__pycache__/a.pyc"]
    ignores = {
        ".gitignore": "*.log\n",
        "job/.gitignore": "big/\r\n!\n",
        "job/.launchignore": "!keep.log\n!.env\n!runs/\n*.md\n",
        "job/pkg/.gitignore": "*.tmp\n",
    }
    write(here, dict.fromkeys([".git/HEAD", *sent, *left], "") | ignores)
    (here / "job/innocent").symlink_to(".env")
    (here / "job/pkg/loop").symlink_to("..")
    (here / "job/dangling").symlink_to("nowhere")
    assert code.select(here / "job") == [name.removeprefix("job/") for name in sent]


def test_a_job_in_a_folder_that_its_repository_ignores_is_still_sent(here):
    write(here, {".git/HEAD": "", ".gitignore": "scratch/\n", "scratch/try/a.py": ""})
    assert code.select(here / "scratch/try") == ["a.py"]


def test_a_huge_folder_is_refused_by_naming_what_is_big(here):
    write(here, {"a.py": "", "data/deep/dump.bin": ""})
    os.truncate(here / "data/deep/dump.bin", 3_000_000_000)
    with pytest.raises(InputError, match=r"(?s)data/deep/dump.bin  3.0 GB.*\.launchignore"):
        code.select(here)
    assert code.select(here, [here / "data"]) == ["a.py"]
