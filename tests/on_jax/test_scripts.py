"""JAX is truly distributed on processors, so these run as they would on a pod."""

import ipaddress
import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from support.project import SCRIPTS
from support.training import losses, run_python
from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
long = pytest.mark.long
STOCK_ORBAX = """
import sys, numpy, orbax.checkpoint as ocp
found = ocp.StandardCheckpointer().restore(sys.argv[1], {"weights": numpy.zeros((8, 4), "float32")})["weights"]
print(found.tolist())
"""


def sharded_job(launch, **keys):
    launch.job((SCRIPTS / "jax_sharded.py").read_text(), **{"engine": None, "environment": "jax"} | keys)


def model_files(launch, run="r"):
    model = launch.results(run) / "model"
    chunks = [path for path in model.rglob("*") if path.is_file() and path.name[0].isdigit()]
    assert chunks
    return {path.relative_to(model): path.read_bytes() for path in chunks}


@pytest.mark.parametrize("store", ["folder", pytest.param("bucket", marks=long)])
def test_a_killed_host_recovers_to_the_unbroken_result_in_a_checkpoint_that_stock_orbax_reads(launch, request, store):
    bucket = {"store": request.getfixturevalue("cloud").storage.make("s3://mine/runs")} if store == "bucket" else {}
    sharded_job(launch, env={"HOLD": "4"}, checkpoints=bucket, limits={"max_restarts": 1})
    launch("run", "-d")
    wait_for((launch.signals / "held-0").exists, seconds=900)  # the environment may have to be installed
    ranks = [psutil.Process(launch.heard(f"held-{worker}")) for worker in (0, 1)]
    assert [launch.heard(f"devices-1-{worker}") for worker in (0, 1)] == [[4, 2, 1]] * 2
    listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    python = ranks[0].cmdline()[0]
    launch.wait_for_commit(2)
    assert launch.steps() == [2]
    ranks[1].kill()
    launch("attach")
    assert launch.json("status")["attempt"] == 2

    launch("run", "--name", "unbroken", "--set", "env.HOLD=0", "--set", "env.OWN_START=2")
    assert [step for step, _ in losses(launch)] == list(range(1, 7))
    assert losses(launch) == losses(launch, "unbroken") and model_files(launch) == model_files(launch, "unbroken")
    read = run_python(python, "-c", STOCK_ORBAX, launch.results() / "model", env={"JAX_PLATFORMS": "cpu"})
    assert all(0.2 < weight < 1 for row in json.loads(read.stdout) for weight in row)


@long
def test_a_checkpoint_moves_to_another_number_of_hosts(launch, stacks):
    sharded_job(launch)
    launch("run")
    before = dict(losses(launch))
    launch("resume", "--step", "2", "--stack", "one", "-y")
    assert launch.heard("devices-2-0") == [4, 4, 1] and dict(losses(launch)) == pytest.approx(before, abs=1e-6)


@long
def test_one_hosts_exit_ends_the_run_though_the_other_waits_for_it(launch):
    code = "import jax; jax.devices(); sys.exit('no data here') if WORKER else pause()"
    launch.job(code, engine="jax", environment=None, limits={"max_restarts": 0})
    assert "no data here" in launch("run", expect=1).stderr


@long
def test_a_value_that_differs_between_hosts_is_not_saved_as_the_first_ones_and_a_shell_script_joins(launch):
    launch.job(engine="jax", environment=None, script="job.sh")
    code = (
        "import jax; from podlaunch_payload.train.jax import checkpoints as c; c.save(1, {'row': jax.process_index()})"
    )
    launch.write("job.sh", f'python -c "{code}"')
    assert "differs between them" in launch("run", expect=1).stderr


@long
def test_every_host_finds_its_programs_in_the_compile_cache_of_an_earlier_run(launch):
    code = """
        os.environ["LAUNCH_JAX_CACHE"] = os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{os.environ['SIGNALS']}/{WORKER}"
        import jax

        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        everywhere = jax.NamedSharding(jax.make_mesh((2,), ("all",)), jax.P())
        jax.jit(lambda: jax.numpy.arange(8).sum(), out_shardings=everywhere)().block_until_ready()
        tell(f"{os.environ['LAUNCH_RUN']}-{WORKER}", events.count("/jax/compilation_cache/cache_hits"))
    """
    launch.job(code, engine="jax", environment=None, env={"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"})
    for name, hits in (("first", 0), ("second", 1)):
        launch("run", "--name", name)
        assert [launch.heard(f"{name}-{worker}") for worker in (0, 1)] == [hits, hits]


@long
def test_hosts_with_jax_alone_time_their_all_reduce_with_it(launch):
    launch.job("tell('environment', Path(sys.prefix).name)", engine="jax", environment=None)
    launch("run")
    program = """
import sys
from podlaunch.doctor import collective
from podlaunch.progress import ignore
from podlaunch.provision import stacks
from podlaunch.ssh.remote import remotes
from podlaunch.ssh.session import Session

with Session(None) as session:
    hosts = remotes(session, stacks.connect(session, stacks.describe("local"), ignore, for_a_run=False))
    print(*(f"{check.status}: {check.detail}" for check in collective.examine(hosts, sys.argv[1:])))
"""
    said = run_python(sys.executable, "-c", program, launch.heard("environment"), env=launch.env, cwd=launch.folder)
    assert said.stdout.startswith("passed: ") and "over 2 devices" in said.stdout


@long
def test_a_keras_script_for_one_machine_starts_with_the_same_weights_on_every_host(launch):
    code = """
        import keras
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        tell(f"weights-{WORKER}", [len(keras.distribution.list_devices()), model.get_weights()[0].tolist()])
    """
    launch.job(code, engine=None, environment="keras")
    launch("run")
    assert launch.heard("weights-0") == launch.heard("weights-1") and launch.heard("weights-0")[0] == 2


@long
@pytest.mark.parametrize("library", ["easydel", "gemma"])
def test_an_example_learns_as_one_process_does_and_recovers(launch, stacks, request, library):
    examples = Path(__file__).parents[2] / "examples"
    shutil.copy(examples / library / "train.py", launch.folder)
    shutil.copy(examples / "corpus.txt", launch.folder)
    args = ["--data=corpus.txt", "--steps=8", "--save-steps=2", "--batch=4", "--length=16", "--rate=1e-2"]
    if library == "easydel":
        args.append(f"--model={request.getfixturevalue('reference').models / 'gemma3-wide'}")
    # Compiling takes most of the time, and every run compiles the same programs.
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(launch.signals / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    launch.job((SCRIPTS / "held_example.py").read_text(), engine=None, environment=library, args=args, env=cache)
    launch("run", "--name", "unbroken")
    launch("run", "--name", "alone", "--stack", "one")
    unbroken = dict(losses(launch, "unbroken"))
    assert unbroken[8] < unbroken[1] - 0.1
    print("largest difference:", max(abs(loss - unbroken[step]) for step, loss in losses(launch, "alone")))
    assert dict(losses(launch, "alone")) == pytest.approx(unbroken, abs=1e-3)

    launch("run", "-d", "--set", "env.HOLD=5", "--set", "limits.max_restarts=1")
    wait_for((launch.signals / "held-1").exists, seconds=600)
    wait_for(lambda: 4 in launch.steps())
    psutil.Process(launch.heard("held-1")).kill()
    launch("attach")
    assert launch.json("status")["attempt"] == 2
    assert dict(losses(launch)) == unbroken and model_files(launch) == model_files(launch, "unbroken")
    assert [event["step"] for event in launch.events("checkpoint")].count(4) == 1  # it did not start over
    assert not list(launch.results().glob("[mc]*/**/worker-1")) and not launch.json("status")["warnings"]
