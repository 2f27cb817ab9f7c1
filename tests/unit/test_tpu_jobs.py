"""What each host of a pod is told, and what is refused, without torch_xla."""

import dataclasses
import json
import os
import subprocess
import sys
import tracemalloc

import numpy
import pytest
import safetensors.numpy

from podlaunch import api, paths
from podlaunch.checkpoints.layouts import layout_of
from podlaunch.deploy import locks
from podlaunch.engines import ENGINES
from podlaunch.engines.placement import Placement
from podlaunch.errors import InputError
from podlaunch.provision import stacks
from podlaunch_payload.helper import devices
from podlaunch_payload.train import shards, tpu_lock
from podlaunch_payload.train.xla import libpython, program


@pytest.mark.parametrize(
    ("stack", "recipe", "engine", "hosts", "processes", "devices", "batch"),
    [("tpu-v4-32", "gemma3-lora", "xla-spmd", 4, 1, 16, 64), ("tpu-v3-8", "gpt2-fsdp", "xla-spawn", 1, 4, 8, 32)],
)
def test_a_bare_run_on_a_tpu_stack_is_its_recipe(
    here, monkeypatch, stack, recipe, engine, hosts, processes, devices, batch
):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    plan = api.dry_run(stack=stack)
    assert (plan.name, plan.engine, plan.environment, len(plan.hosts)) == (recipe, engine, "tpu", hosts)
    for host in plan.hosts:
        assert host.launcher[3:5] == ["podlaunch_payload.train.xla.spawner", str(processes)]
        assert host.program[3:7] == ["podlaunch_payload.train.xla.start", "-P", "-m", "podlaunch_payload.train"]
        assert (host.env["PJRT_DEVICE"], host.env["LAUNCH_XLA_DEVICES"]) == ("TPU", str(devices))
        assert "attempt" not in host.env["XLA_PERSISTENT_CACHE_PATH"]
        (sent,) = map(json.loads, host.files.values())
        assert sent["train"]["args"]["per_device_train_batch_size"] * devices == batch


def test_a_script_gets_a_process_on_every_chip_and_on_processors_one_host(here):
    (here / "train.py").touch()
    (here / "launch.yaml").write_text("script: train.py")
    plan = api.dry_run(stack="tpu-v6e-16")
    assert plan.engine == "xla-spawn" and [host.launcher[4] for host in plan.hosts] == ["4"] * 4
    (host,) = api.dry_run(overrides=["engine=xla-spmd"]).hosts
    assert (host.env["PJRT_DEVICE"], host.env["CPU_NUM_DEVICES"], host.env["LAUNCH_XLA_DEVICES"]) == ("CPU", "2", "2")


@pytest.mark.parametrize(
    ("stack", "change", "said"),
    [
        ("tpu-v3-8", "engine=deepspeed", "deepspeed cannot use the TPUs"),
        ("g6", "engine=xla-spmd", "cannot use the GPUs"),
        ("local", "environment=tpu", "has no TPUs. Use xla-cpu"),
        ("local", "environment=cpu", "needs torch-xla, which the environment lacks. Use `environment: xla-cpu`"),
        ("local", "env.CPU_NUM_DEVICES=4", "or use engine: xla-spmd"),
        ("tpu-v3-8", "train.args.fp16=true", "TPUs have no fp16"),
        ("tpu-v3-8", "train.args.max_length=null", "rows of one length"),
        ("tpu-v3-8", "train.args.optim=paged_adamw_8bit", "does not run on XLA"),
        ("tpu-v3-8", "train.strategy.zero_stage=3", "ZeRO needs `engine: deepspeed`"),
        ("tpu-v3-8", "train.method=full", "describes a new model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_host(here, stack, change, said):
    with pytest.raises(InputError) as refusal:
        api.dry_run("gpt2-fsdp", stack, overrides=[change])
    assert said in str(refusal.value)


def test_the_tpu_environment_is_its_twin_and_libtpu():
    tpu, twin = (
        set(locks.parse((paths.bundled("environments") / name / "lock.txt").read_text())) for name in ("tpu", "xla-cpu")
    )
    assert twin < tpu and [pin.name for pin in tpu - twin] == ["libtpu"]
    assert len({pin.version for pin in twin if pin.name in ("torch", "torch-xla")}) == 1


def test_a_checkpoints_files_tell_its_devices():
    v1 = layout_of(
        ["trainer_state.json", *(name for n in range(8) for name in (shards.file_name(n, 8), f"rng_state_{n}.pth"))]
    )
    assert v1.ranks == 8 and v1.obstacle
    v2 = layout_of(["trainer_state.json", "rng_state.pth", "spmd-on-16-devices"])
    assert v2.ranks == 16 and not v2.obstacle


@pytest.mark.parametrize(
    ("words", "source", "args"),
    [
        (["t.py", "--a", "--num_cores", "8", "b"], "", ["--a", "b"]),
        (["t.py", "--tpu_num_cores=8"], "", []),
        (["t.py", "--num_cores", "8"], "'--num_cores'", ["--num_cores", "8"]),
        (["./xla_spawn.py", "--num_cores", "8", "t.py", "--a"], "", ["--a"]),
        (["-m", "t", "--num_cores", "8"], "", []),
    ],
)
def test_a_count_of_cores_is_dropped_unless_the_script_reads_it(here, monkeypatch, words, source, args):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (here / "t.py").write_text(source)
    found = program.find(words)
    assert (found.path, found.args) == (str(here / "t.py"), args)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="TPU hosts run Linux")
def test_a_live_holder_of_the_lock_is_named_and_a_dead_ones_lock_is_cleared(tmp_path):
    lock = tmp_path / "libtpu_lockfile"
    holding = (
        "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", holding, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert devices.lockers(lock) == {holder.pid}
        with pytest.raises(InputError, match=f"in use by process {holder.pid} "):
            tpu_lock.claim(lock)
        assert lock.exists() and holder.poll() is None
        holder.kill()
    tpu_lock.claim(lock)
    assert not lock.exists()


@pytest.mark.parametrize(("pci_id", "functions", "processes"), [("0x005e", 1, 4), ("0x0076", 2, 8)])
def test_a_tpu7x_chip_is_two_devices_with_a_process_each(here, pci_id, functions, processes):
    for address in (f"0000:00:0{chip}.{function}" for chip in range(4) for function in range(functions)):
        (here / address).mkdir()
        (here / address / "vendor").write_text("0x1ae0\n")
        (here / address / "device").write_text(f"{pci_id}\n")
    names = devices.tpu_chips(here)
    cluster = dataclasses.replace(stacks.describe("tpu-v4-8"), device_name=names[0])
    launch = ENGINES["xla-spawn"].launch(Placement(cluster, 0, None, "e", "python", 1, []))
    assert (len(names), launch.ranks, launch.env["LAUNCH_XLA_DEVICES"]) == (4, processes, str(processes))


def test_libpython_is_linked_where_torch_xla_looks(tmp_path, monkeypatch):
    for folder in ("lib", "packages/torch_xla"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(libpython.sysconfig, "get_config_var", {"LDVERSION": "3.99", "LIBDIR": "/install/lib"}.get)
    assert not libpython.link_into(tmp_path / "packages")
    (tmp_path / "lib/libpython3.99.so.1.0").write_text("library")
    assert libpython.link_into(tmp_path / "packages")
    assert (tmp_path / "packages/torch_xla/lib/libpython3.99.so.1.0").read_text() == "library"


def test_joining_shards_holds_less_than_a_layer_in_memory_and_splits_large_models(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_MAX_FILE_BYTES", 40 << 20)
    whole = {f"layer.{n}": numpy.random.default_rng(n).random((1021, 4096), numpy.float32) for n in range(4)}
    about = shards.metadata({name: list(value.shape) for name, value in whole.items()})
    for rank in range(8):
        own = {name: numpy.pad(value, ((0, 3), (0, 0)))[rank * 128 : rank * 128 + 128] for name, value in whole.items()}
        safetensors.numpy.save_file(own, tmp_path / shards.file_name(rank, 8), about)
    (target := tmp_path / "whole").mkdir()
    tracemalloc.start()
    shards.consolidate(tmp_path, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole["layer.0"].nbytes
    places = json.loads((target / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) == 2
    assert all(
        (safetensors.numpy.load_file(target / places[name])[name] == value).all() for name, value in whole.items()
    )

    os.remove(tmp_path / shards.file_name(5, 8))
    with pytest.raises(InputError, match=r"rank5-of-8-model\.safetensors is missing"):
        shards.consolidate(tmp_path, target)
