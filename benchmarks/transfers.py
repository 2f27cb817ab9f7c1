"""Times copying large files each way, and a tree of small files. Checkpoints use the same code as `pull` and `push`."""

import filecmp
import functools
import getpass
import os
import random
import shutil
import subprocess
import threading
from pathlib import Path

import psutil

from benchmarks.commands import WAYS
from benchmarks.fleet import SEPARATE, Fleet
from benchmarks.timing import US, Contender, in_parallel, race, seconds_of

GIB = 2**30


def _fill(path: Path, size: int) -> Path:
    block = bytearray(os.urandom(2**24))
    with path.open("wb") as file:
        for number in range(size // len(block)):
            block[:8] = number.to_bytes(8)
            file.write(block)
    return path


def _rclone(fleet: Fleet, way: str, source: str, target: str) -> list[str]:
    login = {
        "host": fleet.address(0),
        "port": fleet.port if way == "near" else fleet.far_port,
        "user": getpass.getuser(),
    }
    login |= {"key-file": fleet.folder / "id", "concurrency": 128, "chunk-size": "255k"}
    flags = [f"--sftp-{name}={value}" for name, value in login.items()]
    streams = ["--multi-thread-streams=16", "--multi-thread-cutoff=32M"]
    return ["rclone", "--config=/dev/null", "copyto", *flags, "--sftp-disable-hashcheck", *streams, source, target]


def _one_file(fleet: Fleet, way: str, size: int, is_upload: bool, peers: list[str], rounds: int) -> None:
    source, copy = _fill(fleet.folder / "source.bin", size), fleet.folder / "copy.bin"
    stack, host = fleet.stack(way, 1), f"{way}-0"
    fleet.warm_masters([host])
    subprocess.run([fleet.launch, "ssh-all", "-ns", stack, "true"], env=fleet.env, check=True)

    def ends(prefix: str) -> list[str]:
        return [str(source), f"{prefix}{copy}"] if is_upload else [f"{prefix}{source}", str(copy)]

    commands = {
        US: [fleet.launch, "push" if is_upload else "pull", "--stack", stack, *ends("")],
        "rsync": ["rsync", "--whole-file", "--inplace", "-e", f"ssh -F {fleet.warm_config}", *ends(f"{host}:")],
        "scp": ["scp", "-F", str(fleet.warm_config), "-X", "nrequests=256", "-X", "buffer=204800", *ends(f"{host}:")],
        "rclone": _rclone(fleet, way, *ends(":sftp:")),
    }
    clear, is_same = functools.partial(copy.unlink, missing_ok=True), lambda: filecmp.cmp(source, copy, shallow=False)
    contenders = {name: Contender(commands[name], clear, is_same) for name in (US, *peers)}
    what = f"{'restore' if is_upload else 'collect'} {size / GIB:g} GiB, {WAYS[way]}"
    race(what, contenders, fleet.env, rounds)
    if way == "near":
        print(f"| {what}, peak memory of `launch` and the pool | {_peak(fleet, contenders[US]) / 1e6:.0f} MB | |")
    clear()
    source.unlink()
    fleet.cool()


def _peak(fleet: Fleet, contender: Contender) -> int:
    running = threading.Thread(target=seconds_of, args=(contender, fleet.env))
    running.start()
    pool, peak = fleet.own_processes("podlaunch.ssh.pool"), 0
    while running.is_alive():
        try:
            ours = [child for child in psutil.Process().children() if child.name() == "launch"]
            peak = max(peak, sum(process.memory_info().rss for process in pool + ours))
        except psutil.Error:
            pass
        running.join(0.1)
    return peak


def far(fleet: Fleet, rounds: int) -> None:
    for is_upload in (False, True):
        _one_file(fleet, "far", GIB, is_upload, ["rsync", "scp", "rclone"], rounds)


def near(fleet: Fleet, rounds: int) -> None:
    _one_file(fleet, "near", 4 * GIB, False, ["rsync"], rounds)


def write_tree(folder: Path, count: int) -> Path:
    """Write `count` small source files, and return the path of the last."""
    seeded = random.Random(0)
    for number in range(count):
        path = folder / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {seeded.randbytes(seeded.randint(100, 4000)).hex()}\n")
    return path


def edit(path: Path) -> None:
    with path.open("a") as file:
        file.write("# edited\n")


def tree(fleet: Fleet, rounds: int, count: int = 2000, ways: tuple[str, ...] = tuple(WAYS)) -> None:
    edited = write_tree(source := fleet.folder / "tree", count)
    homes = [fleet.home(host) for host in range(SEPARATE)]
    for way in ways:
        names, stack = fleet.names(way, SEPARATE), fleet.stack(way, SEPARATE)
        fleet.warm_masters(names)
        subprocess.run([fleet.launch, "ssh-all", "-ns", stack, "true"], env=fleet.env, check=True)
        rsync = f"exec rsync -a -e 'ssh -F {fleet.warm_config}' {source}/"
        commands = {
            US: [fleet.launch, "push", "--stack", stack, str(source), US],
            "rsync": in_parallel([f"{rsync} {name}:{home}/rsync" for name, home in zip(names, homes, strict=True)]),
        }

        def clear(name: str) -> None:
            for home in homes:
                shutil.rmtree(home / name, ignore_errors=True)

        def has_arrived(name: str) -> bool:
            return all((home / name / edited.relative_to(source)).read_bytes() == edited.read_bytes() for home in homes)

        for state, before in (("cold", clear), ("one file changed", lambda _: edit(edited))):
            contenders = {
                name: Contender(command, functools.partial(before, name), functools.partial(has_arrived, name))
                for name, command in commands.items()
            }
            race(f"push {count:,} files to {SEPARATE} hosts, {state}, {WAYS[way]}", contenders, fleet.env, rounds + 2)
        fleet.cool()
    shutil.rmtree(source)


def tenfold(fleet: Fleet, _: int) -> None:
    """Time transfers ten times the usual size, and the usual size too, so that both are measured alike."""
    for way, is_upload in (("near", False), ("far", False), ("far", True)):
        for size in (GIB, 10 * GIB):
            _one_file(fleet, way, size, is_upload, [], 1)
    for count in (2000, 20_000):
        tree(fleet, -1, count, ("near",))
