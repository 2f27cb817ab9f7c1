"""QLoRA, ZeRO, a kill and resume, and the plan's memory, on one device. `make test-gpu` runs them on a GPU.

Each test also has a variant for processors, so that it is kept working where there is no GPU. The models have random
weights, so nothing is downloaded but the environment.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from podlaunch_payload.helper import devices
from podlaunch_payload.train.tasks import ops
from support.project import SCRIPTS
from support.training import losses, make_models, run_python, weights
from support.waiting import wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(3600)]
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not devices.gpus(), reason="this machine has no NVIDIA GPU")]
GIB = 2**30
ENDED = ("failed", "stopped", "succeeded")
MAKE_LLAMA = """
import sys, torch, transformers
folder, width, layers = sys.argv[1], *map(int, sys.argv[2:])
config = transformers.AutoConfig.from_pretrained(folder)
config.update({"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": 32000})
config.update({"num_attention_heads": width // 64, "num_key_value_heads": 4, "max_position_embeddings": 8192})
transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
"""
# The method, the strategy, the batch, the length on a GPU, and whether activations are checkpointed.
MEMORY_CASES = [
    ("full", None, 4, 512, False),
    ("lora", None, 2, 1024, False),
    ("qlora", None, 1, 8192, True),  # where attention that keeps its scores would add 4 GiB or more
    ("full", {"zero_stage": 2}, 2, 512, False),
    ("lora", {"zero_stage": 3}, 1, 2048, True),
]
# The same, after the objective and with further arguments. Where the model generates, the length is a completion's.
OBJECTIVE_MEMORY_CASES = [
    ("dpo", "full", None, 2, 512, False, {}),
    ("kto", "lora", {"zero_stage": 2}, 2, 1024, False, {}),
    ("grpo", "full", {"zero_stage": 3}, 2, 256, True, {"beta": 0.04, "num_generations": 2}),
    ("grpo", "lora", None, 2, 256, True, {"steps_per_generation": 32}),  # where the cache is the largest part
    ("distill", "qlora", None, 4, 256, False, {}),
]


@dataclass
class Device:
    environment: str
    models: Path

    @property
    def is_gpu(self):
        return self.environment == "cuda"

    def write_job(self, launch, model, method, strategy, args, train=None, **keys):
        launch.write("stacks/Pulumi.yaml", "name: device")
        launch.write("stacks/Pulumi.local.yaml", "config: {'podlaunch:kind': local, 'podlaunch:hosts': 1}")
        train = {"model": str(model), "data": "rows.jsonl", "method": method, "strategy": strategy} | (train or {})
        train["args"] = {"logging_steps": 1} | args
        engine = "deepspeed" if strategy else "torchrun"
        launch.write_job({"engine": engine, "environment": self.environment, "train": train, **keys})


@pytest.fixture(scope="module", params=[pytest.param("cuda", marks=ON_A_GPU), "cpu"])
def device(request, tmp_path_factory):
    made = make_models(tmp_path_factory.mktemp(request.param), "tiny_model.py", request.param)
    return Device(request.param, made / "output")


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        pytest.param("qlora", None, id="qlora"),
        pytest.param("full", {"zero_stage": 3, "offload_optimizer": "cpu"}, id="zero-cpu"),
        # What the plan chooses for the 70B recipe on one p4d.
        pytest.param("full", {"offload_optimizer": "nvme", "offload_param": "cpu"}, id="zero-nvme"),
    ],
)
def test_the_payload_learns_and_a_killed_rank_resumes_with_the_same_losses(launch, device, method, strategy):
    if strategy and "nvme" in strategy.values() and (lacking := ops.missing_packages(["async_io"])):
        pytest.skip(f"offloading to NVMe needs {', '.join(lacking)}")
    rows = [{"prompt": f"What is {number}?", "completion": f"It is {number * 7}."} for number in range(64)]
    launch.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    args = {"max_steps": 16, "save_steps": 6, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
    env = {"PYTHONPATH": str(SCRIPTS.parent / "held"), "HOLD": "11", "SIGNALS": str(launch.signals)}
    device.write_job(
        launch, device.models / "wide", method, strategy, args, name="r", env=env, limits={"max_restarts": 1}
    )

    launch("run", "-d")
    progress, held = launch.home / "runs/r/progress.json", launch.signals / "attempt-1"
    wait_for(lambda: held.exists() or json.loads(progress.read_text())["state"] in ENDED, seconds=3000)
    assert held.exists(), launch("attach", expect=None).stderr
    wait_for(lambda: launch.steps() == [6], "the first checkpoint")
    psutil.Process(launch.heard("attempt-1")["pid"]).kill()
    launch("attach")

    killed, resumed = launch.heard("attempt-1"), launch.heard("attempt-2")
    assert bool(killed["gpu_bytes"]) == bool(resumed["gpu_bytes"]) == device.is_gpu
    repeated = {step: killed["losses"][step] for step in ("7", "8", "9", "10")}
    # A GPU's kernels do not always add in the same order.
    assert resumed["losses"] == pytest.approx(repeated, rel=0, abs=0.01 * device.is_gpu)
    steps, values = zip(*losses(launch), strict=True)
    assert steps == tuple(range(1, 17)) and values[-1] < values[0] - 0.1 and weights(launch)


def make_llama(launch, device, name, depth=1):
    folder = shutil.copytree(device.models / "wide", launch.root / name)
    width, layers = (1024, 16) if device.is_gpu else (512, 4)
    run_python((device.models / "python").read_text(), "-c", MAKE_LLAMA, folder, width, layers * depth, env={})
    return folder


def objective_settings(objective, length, teacher):
    """Return a row that fills `length` tokens, and the objective's `train.args` and other keys of `train`."""
    text = " This row is long." * 600
    generating = {"max_completion_length": length, "generation_kwargs": {"min_new_tokens": length}}
    return {
        "sft": ({"text": text}, {"max_length": length}, {}),
        "dpo": ({"prompt": "Go.", "chosen": f"Yes.{text}", "rejected": f"No.{text}"}, {"max_length": length}, {}),
        "kto": ({"prompt": "Go.", "completion": text, "label": True}, {"max_length": length}, {}),
        "grpo": ({"prompt": text[: 4 * length]}, generating, {"rewards": ["rewards.py:length"]}),
        "distill": ({"prompt": text[:length]}, generating, {"teacher": str(teacher)}),
    }[objective]


@pytest.mark.parametrize(
    "cases", [[("sft", *case, {}) for case in MEMORY_CASES], OBJECTIVE_MEMORY_CASES], ids=["sft", "objectives"]
)
def test_the_planned_memory_is_close_to_the_peak(launch, device, cases):
    """The peak on a GPU includes what other programs hold of it."""
    model, shortening = make_llama(launch, device, "llama"), 1 if device.is_gpu else 8
    teacher = make_llama(launch, device, "teacher", depth=3) if cases is OBJECTIVE_MEMORY_CASES else None
    launch.write("rewards.py", "def length(completion_ids, **_):\n    return [ids[0] % 7 for ids in completion_ids]\n")

    print("\n| Objective | Method | How | Batch x length | Planned, GiB | Peak, GiB | Error |\n" + "|---" * 7 + "|")
    errors = []
    for number, (objective, method, strategy, batch, length, checkpointing, own_args) in enumerate(cases):
        row, args, train = objective_settings(objective, length // shortening, teacher)
        launch.write("rows.jsonl", (json.dumps(row) + "\n") * 16)
        args |= {"max_steps": 2, "save_strategy": "no"} | own_args
        args |= {"per_device_train_batch_size": batch, "activation_checkpointing": checkpointing}
        device.write_job(launch, model, method, strategy, args, train | {"objective": objective}, name=f"case-{number}")
        launch("run")
        account = json.loads((launch.results(f"case-{number}") / "sizing.json").read_text())
        planned, peak = (account[key]["peak_memory"] / GIB for key in ("estimated", "measured"))
        errors.append(planned / peak - 1)
        how = (f"ZeRO-{strategy['zero_stage']}" if strategy else "torchrun") + ", checkpointing" * checkpointing
        size = f"{batch} x {length // shortening}"
        print(f"| {objective} | {method} | {how} | {size} | {planned:.2f} | {peak:.2f} | {errors[-1]:+.0%} |")
    # Too low a plan lets a job run out of memory, which costs more than one that is too high.
    assert all(-0.15 < error < 0.5 for error in errors), errors
