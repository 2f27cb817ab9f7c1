"""Times `ssh-all`, warm and cold, on up to 256 hosts, and the commands that contact no host."""

import shutil
import sys

from benchmarks.fleet import Fleet
from benchmarks.timing import US, Contender, in_parallel, race, seconds_of

_FABRIC = """
import sys, fabric
config = fabric.Config(runtime_ssh_path=sys.argv[1])
group = fabric.ThreadingGroup(*sys.argv[2:], config=config, connect_kwargs={"look_for_keys": False})
group.run("true", in_stream=False)
"""
WAYS = {"near": "loopback", "far": "100 ms"}


def _ssh_all(fleet: Fleet, way: str, count: int) -> list[str]:
    return [fleet.launch, "ssh-all", "--stack", fleet.stack(way, count), "--", "true"]


def _pdsh(config: object, way: str, count: int) -> list[str]:
    options = [f"PDSH_SSH_ARGS=-F {config} %h", "pdsh", "-S", "-R", "ssh", "-f", str(count)]
    return ["env", *options, "-w", f"{way}-[0-{count - 1}]", "true"]


def warm(fleet: Fleet, rounds: int) -> None:
    for way, count in ((way, count) for way in WAYS for count in (32, 128)):
        ours, names = Contender(_ssh_all(fleet, way, count)), fleet.names(way, count)
        fleet.warm_masters(names)
        seconds_of(ours, fleet.env)
        contenders = {
            US: ours,
            "pdsh": Contender(_pdsh(fleet.warm_config, way, count)),
            "parallel ssh": Contender(
                in_parallel([f"exec ssh -n -F {fleet.warm_config} {name} true" for name in names])
            ),
        }
        race(f"`ssh-all true`, warm, {count} hosts, {WAYS[way]}", contenders, fleet.env, 3 * rounds)
        fleet.cool()


def cold(fleet: Fleet, rounds: int) -> None:
    for way, count in ((way, count) for way in WAYS for count in (32, 128)):
        clush = ["clush", "-S", "-f", str(count), "-o", f"-F {fleet.config}", "-w", f"{way}-[0-{count - 1}]", "true"]
        commands = {
            US: _ssh_all(fleet, way, count),
            "pdsh": _pdsh(fleet.config, way, count),
            "clush": clush,
            "Fabric": [sys.executable, "-c", _FABRIC, str(fleet.config), *fleet.names(way, count)],
        }
        contenders = {name: Contender(command, fleet.cool) for name, command in commands.items()}
        race(f"`ssh-all true`, cold, {count} hosts, {WAYS[way]}", contenders, fleet.env, rounds)


def many(fleet: Fleet, rounds: int) -> None:
    for way, count in (("near", 64), ("near", 256), ("behind", 64), ("behind", 256)):
        command = _ssh_all(fleet, way, count)
        first = seconds_of(Contender(command, fleet.cool), fleet.env)
        again = sorted(seconds_of(Contender(command), fleet.env) for _ in range(rounds))[rounds // 2]
        (pool,) = fleet.own_processes("podlaunch.ssh.pool")
        where = ", behind one jump host" if way == "behind" else ""
        megabytes = pool.memory_info().rss / 1e6
        print(f"| {count} hosts{where} | {first:.3g} s cold, {again:.3g} s warm | pool {megabytes:.0f} MB |")
        fleet.cool()


def start(fleet: Fleet, rounds: int) -> None:
    """Time `launch --help`, and `launch status` for a run that has ended."""
    (project := fleet.folder / "ended").mkdir()
    (project / "job.py").touch()
    (project / "launch.yaml").write_text("{script: job.py, engine: plain}")
    seconds_of(Contender([fleet.launch, "run", "--stack", fleet.stack("near", 1)], cwd=project), fleet.env)
    sky = ["env", f"HOME={fleet.folder}", "SKYPILOT_DISABLE_USAGE_COLLECTION=1", shutil.which("sky") or "sky", "--help"]
    for word in ("--help", "status"):
        race(
            f"`launch {word}`",
            {US: Contender([fleet.launch, word]), "`sky --help`": Contender(sky)},
            fleet.env,
            rounds + 2,
        )
