"""Users' own scripts under the XLA engines."""

import fcntl
import os

import pytest

from support.project import SCRIPTS
from support.training import QUICK, losses, weights
from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(1200)]
AS_MAIN = '\nif __name__ == "__main__":\n    main()\n'
FOR_XLA_SPAWN = '\ndef _mp_fn(index):\n    main()\n\nif __name__ == "__main__":\n    raise SystemExit("not so")\n'


def job(launch, twin, engine, ending, model, env, args=()):
    source = (SCRIPTS / "xla_trainer.py").read_text() + ending
    inputs = {"base": str(twin.models / model)}
    launch.job(source, engine=engine, environment=None, env=env | QUICK, inputs=inputs, args=["{base}", *args])


def assert_export_gives_the_trained_logits(launch, twin):
    check = """
        import sys, torch, transformers
        rows, logits = torch.load(f"{sys.argv[1]}/output/logits.pt")
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{sys.argv[1]}/model")
        torch.testing.assert_close(model.eval()(input_ids=rows).logits, logits, atol=1e-5, rtol=0)
    """
    twin.without_xla(launch.write("check.py", check), launch.results())


def test_a_plain_trainer_script_is_sharded_over_four_devices_and_survives_a_stop(launch, twin):
    job(launch, twin, "xla-spmd", AS_MAIN, "gpt2", {"CPU_NUM_DEVICES": "4"})
    assert "global batch: 8" in launch("run", "--name", "unbroken").stdout
    launch("run", "-d", "--set", "env.BREAK=1")
    wait_for((launch.signals / "paused").exists, seconds=300)
    launch("stop")
    assert launch.steps() == [5]
    launch("resume")
    by_rows, by_columns = "{devices=[4,1]0,1,2,3}", "{devices=[1,4]0,1,2,3}"
    assert launch.heard("sharding-1") == launch.heard("sharding-2") == [[8, 16], by_rows, [by_columns, by_rows]]
    assert losses(launch) == losses(launch, "unbroken") and weights(launch) == weights(launch, "unbroken")
    assert_export_gives_the_trained_logits(launch, twin)


@pytest.mark.parametrize("fsdp", [[], ["v1"]])
def test_a_script_for_xla_spawn_py_uses_every_chip_whatever_its_num_cores(launch, twin, pod, fsdp):
    job(launch, twin, "xla-spawn", FOR_XLA_SPAWN, "gpt2", pod(), [*fsdp, "--num_cores", "8"])
    shown = launch("run").stdout
    assert "--num_cores is not needed" in shown and "2 TPU devices; global batch: 4" in shown
    unbroken = weights(launch), losses(launch)
    launch("resume", "--step", "5", "-y")
    assert (weights(launch), losses(launch)) == unbroken
    assert_export_gives_the_trained_logits(launch, twin)


def test_a_script_that_spawns_runs_once_on_each_device_and_a_threads_failure_ends_the_run(launch, twin, pod):
    source = """
        import torch_xla.distributed.xla_multiprocessing as xmp

        def _mp_fn(index, word):
            tell(f"rank-{index}", [WORKER, word, os.environ["XLA_PERSISTENT_CACHE_PATH"]])
            for rank in range(4):
                pause(f"rank-{rank}")
            pause() if index != 3 else {}["distinctive"]

        if __name__ == "__main__":
            xmp.spawn(_mp_fn, args=("given",), nprocs=8)
    """
    launch.job(source, engine="xla-spawn", environment=None, env=pod(devices=4, POD_IS_V3="1"))
    said = launch("run", expect=1).stderr
    assert "worker 0 (local-0)" in said and "KeyError: 'distinctive'" in said
    first = [launch.heard(f"rank-{rank}") for rank in range(4)]
    assert [each[:2] for each in first] == [[1, "given"], [1, "given"], [0, "given"], [0, "given"]]
    assert "attempt" not in first[0][2] and os.path.isdir(first[0][2])


def test_a_tpu_job_never_runs_on_other_devices_than_the_stacks(launch, twin, pod):
    env = pod()
    launch.job("tell('ran', True)", engine="xla-spmd", environment=None, env=env | {"POD_DEVICES": "1"})
    assert "XLA finds 1 TPU devices, and the stack should have 2" in launch("run", expect=1).stderr
    assert "this host shows no TPU chips" in launch("run", "--set", "env.PYTHONPATH=none", expect=1).stderr
    with open(env["LIBTPU_LOCK_FILE"], "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert f"already in use by process {os.getpid()} (" in launch("run", expect=1).stderr
    assert os.path.exists(env["LIBTPU_LOCK_FILE"]) and not (launch.signals / "ran").exists()


@pytest.mark.parametrize("engine", ["xla-spmd", "xla-spawn"])
def test_a_resume_that_leaves_a_weight_unloaded_fails(launch, twin, engine):
    job(launch, twin, engine, AS_MAIN, "gpt2", {}, ["v1"] * (engine == "xla-spawn"))
    launch("run")
    said = launch("resume", "--step", "5", "-y", "--set", f"inputs.base={twin.models / 'llama'}", expect=1).stderr
    assert "model.embed_tokens.weight" in said and "Resume with the model that saved it" in said
