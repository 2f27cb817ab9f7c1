"""Scripts that call Orbax themselves, on two hosts that share no folder."""

import json

import psutil
import pytest

from support.project import SCRIPTS
from support.training import run_python
from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
long = pytest.mark.long
OLDEST = "jax==0.4.38\norbax-checkpoint==0.11.0\nflax==0.10.2\noptax==0.2.4"
MIDDLE = "jax==0.6.2\norbax-checkpoint==0.11.20\nflax==0.10.7"
TOO_OLD = """
jax==0.4.24
jaxlib==0.4.24
orbax-checkpoint==0.5.3
numpy==1.26.4
scipy==1.12.0
ml-dtypes==0.3.2
tensorstore==0.1.53
"""
READ_MODEL = """
import sys, numpy, orbax.checkpoint as ocp
print(ocp.StandardCheckpointer().restore(sys.argv[1], {"weights": numpy.zeros(8, "float32")})["weights"].tolist())
"""
releases = pytest.mark.parametrize(
    "requirements",
    [
        pytest.param("", id="pinned"),
        pytest.param(OLDEST, id="oldest", marks=long),
        pytest.param(MIDDLE, id="middle", marks=long),
    ],
)


def orbax_job(launch, code, requirements="", **keys):
    launch.write("requirements.txt", requirements)
    launch.job(code, engine="jax", environment="requirements.txt" if requirements else "jax", **keys)


def state_at(step):
    """Return what stock_orbax.py holds after a step, each of which doubles every value and adds one."""
    return [[(first + 1) * 2**step - 1 for first in range(1, 9)], [2 * 2**step - 1] * 2, 2**step - 1]


@releases
def test_a_managers_newest_and_best_steps_are_put_back_after_a_kill_and_it_loads_what_it_has_just_saved(
    launch, requirements
):
    code = (SCRIPTS / "stock_orbax.py").read_text()
    orbax_job(launch, code, requirements, env={"HOLD": "7"}, limits={"max_restarts": 1}, checkpoints={"keep": 1})
    launch("run", "-d")
    wait_for((launch.signals / "held-1").exists, seconds=900)  # the environment may have to be installed
    rank = psutil.Process(launch.heard("held-1"))
    python = rank.cmdline()[0]
    launch.wait_for_commit(6)
    rank.kill()
    launch("attach")

    for worker in (0, 1):
        assert launch.heard(f"found-2-{worker}") == [[2, 6], {"name": "stock"}]
        assert launch.heard(f"end-{worker}") == [["10", "2", "metadata"], state_at(2), state_at(10)]
    assert [(each["step"], each["best"]) for each in launch.json("checkpoints")] == [(2, True), (10, False)]
    assert not list(launch.results().glob("[mco]*/**/worker-1")) and not launch.json("status")["warnings"]
    read = run_python(python, "-c", READ_MODEL, launch.results() / "model", env={"JAX_PLATFORMS": "cpu"})
    assert json.loads(read.stdout) == state_at(10)[0]


@long
@releases
def test_every_checkpointer_restores_in_the_same_attempt_and_after_a_resume_on_one_host(launch, stacks, requirements):
    orbax_job(launch, (SCRIPTS / "orbax_checkpointers.py").read_text(), requirements)
    firsts = {"params": 20, "moments": 21, "best": 22, "flax": 23, "shared": 30} | ({} if requirements else {"v1": 24})
    expected = {name: [first, first + 1023, first] for name, first in firsts.items()}
    expected |= {"described": ["count", "weights"], "flax's": ["checkpoint_10", "checkpoint_20"]}
    launch("run")
    assert launch.heard("found-1-0") == launch.heard("found-1-1") == expected
    assert (launch.signals / "shared/manifest.ocdbt").exists() and not list(launch.results().rglob("shared"))
    launch("resume", "--stack", "one", "--step", launch.steps()[-1], "-y")
    assert launch.heard("found-2-0") == expected | {"flax's": ["checkpoint_20"]}


@long
def test_a_manager_saves_before_a_stop_and_a_script_that_starts_over_may_save_where_it_did_before(launch):
    code = """
        import jax, numpy, orbax.checkpoint as ocp

        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(Path("initial").absolute(), {"value": numpy.ones(2)})
        options = ocp.CheckpointManagerOptions(save_interval_steps=10**6)
        with ocp.CheckpointManager(Path("saves").absolute(), options=options) as manager:
            if done := manager.latest_step():
                tell(f"resumed-{WORKER}", [done, manager.restore(done, args=ocp.args.JsonRestore())])
                sys.exit()
            for step in range(2, 10**6):
                manager.save(step, args=ocp.args.JsonSave({"step": step}))
                jax.experimental.multihost_utils.sync_global_devices("step")
                if step == 10:
                    tell("training")
                time.sleep(0.05)
    """
    orbax_job(launch, code)
    launch("run", "-d")
    launch.heard("training")
    launch("stop")
    assert (last := launch.steps()[-1]) > 10
    launch("resume")
    assert launch.heard("resumed-0") == launch.heard("resumed-1") == [last, {"step": last}]


@long
def test_an_old_orbax_commits_on_one_host_and_names_the_version_that_two_hosts_need(launch, stacks):
    code = """
        import jax, numpy, orbax.checkpoint as ocp
        from podlaunch_payload.train.jax import checkpoints

        if "OWN_MODULE" in os.environ:
            checkpoints.save(1, {"value": numpy.ones(2)})
        if "ON_TWO_HOSTS" in os.environ:  # this JAX cannot compute across CPU hosts, as a manager would
            ocp.PyTreeCheckpointer().save(Path("save").absolute(), {"value": numpy.ones(2)})
        manager = ocp.CheckpointManager(Path("saves").absolute())
        if done := manager.latest_step():
            tell("restored", manager.restore(done, args=ocp.args.StandardRestore())["value"].tolist())
        else:
            manager.save(3, args=ocp.args.StandardSave({"value": numpy.ones(2)}))
            manager.wait_until_finished()
    """
    orbax_job(launch, code, TOO_OLD, limits={"max_restarts": 0})
    launch("run", "--stack", "one")
    launch("resume", "--step", "3", "-y")
    assert launch.heard("restored") == [1, 1]
    for variable, stack, action in (("OWN_MODULE", "one", "work with"), ("ON_TWO_HOSTS", "local", "save to")):
        failed = launch("run", "--name", stack, "--stack", stack, "--set", f"env.{variable}=1", expect=1)
        assert f"orbax-checkpoint 0.5.3 is too old to {action}" in failed.stderr
        assert "Put orbax-checkpoint>=0.11.0" in failed.stderr


@long
def test_an_older_v1_names_the_version_that_two_hosts_need_and_does_not_hang(launch):
    code = """
        import numpy, orbax.checkpoint.experimental.v1 as ocp
        ocp.save_pytree(Path("save").absolute(), {"value": numpy.ones(2)})
    """
    orbax_job(launch, code, MIDDLE, limits={"max_restarts": 0})
    assert "Put orbax-checkpoint>=0.12.8" in launch("run", expect=1).stderr
