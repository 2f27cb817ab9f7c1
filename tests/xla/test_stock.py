"""Against the pinned libraries themselves: their faults, and their way of cutting shards."""

import ast
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.numpy

from podlaunch import paths
from support.project import SCRIPTS
from support.training import QUICK

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
OVER_SPMD = ["keep_tied_weights", "shard_resumed_batches", "report_from_worker_0_only", "copy_to_cpu"]


def test_each_workaround_is_still_needed(twin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_FLAGS", QUICK["XLA_FLAGS"])
    source = ast.parse((paths.payload() / "train/xla/workarounds.py").read_text())
    functions = {node.name for node in source.body if isinstance(node, ast.FunctionDef)}
    fixes = {name for name in functions if not name.startswith("_")} - {"fix_trainer", "spawn_in_place"}

    def probe(mode, devices, names):
        done = twin.on_xla(SCRIPTS / "xla_faults.py", twin.models, mode, *names, devices=devices)
        assert json.loads(done.stdout.splitlines()[-1]) == dict.fromkeys(names, True), done.stderr

    # A process cannot leave SPMD, so there are two. Most of their time goes on imports, so they run together.
    with ThreadPoolExecutor() as pool:
        list(pool.map(probe, ("spawn", "spmd"), (1, 4), (sorted(fixes - {*OVER_SPMD}), [*OVER_SPMD, "saving"])))


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "ranks", "layout"), [("gpt2", 8, "rows"), ("llama", 16, "flat"), ("llama", 16, "rows")]
)
def test_shards_from_four_hosts_are_joined_exactly(launch, twin, model, ranks, layout):
    twin.on_xla(SCRIPTS / "xla_shards.py", twin.models / model, ranks, layout, launch.root / "disks")
    launch.write("stacks/Pulumi.yaml", "name: four")
    launch.write("stacks/Pulumi.local.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 4}")
    source = """
        import shutil
        shutil.copytree(f"{sys.argv[1]}/worker-{WORKER}", OUTPUT / "checkpoint-1")
        (OUTPUT / "checkpoint-1/.done").touch()
    """
    launch.job(source, args=[str(launch.root / "disks")])
    launch("run")
    assert (launch.results() / f"store/attempt-1/step-1/worker-2/rank0-of-{ranks}-model.safetensors").exists()
    launch("export", "--step", "1", "--to", "whole")
    joined, first = (
        safetensors.numpy.load_file(folder / "model.safetensors")
        for folder in (launch.folder / "whole", twin.models / model)
    )
    assert joined.keys() == first.keys()
    assert all(
        (joined[name].shape, joined[name].tobytes()) == (value.shape, value.tobytes()) for name, value in first.items()
    )
