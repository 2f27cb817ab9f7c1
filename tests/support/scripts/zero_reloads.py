"""Trains with DeepSpeed's engine alone on two forked ranks, reloads a checkpoint, and prints how the weights differ.

Each argument is a `zero_optimization` section as JSON, perhaps with `bf16`, `cpu_adam` or the `ranks` that resume.
"""

import json
import os
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from podlaunch_payload import startup
from podlaunch_payload.train.tasks import resharding

startup.install()

import deepspeed  # noqa: E402
import torch  # noqa: E402
import torch._dynamo  # noqa: E402  # an optimizer imports it, which each forked rank would repeat

SAVED, LAST, ROWS, WIDTH = 6, 8, 4, 768


def train(case, folder, name):
    """Train to the last step, from the start or from the checkpoint, and save the weights."""
    deepspeed.init_distributed("gloo")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH))
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    zero = {key: value for key, value in case.items() if key not in ("bf16", "ranks", "cpu_adam")}
    if "offload_optimizer" in zero:
        zero["offload_optimizer"] = {"device": zero["offload_optimizer"], "nvme_path": str(folder / f"swap-{name}")}
    config = {
        "train_batch_size": ROWS,
        "zero_optimization": {"reduce_bucket_size": 2_000_000, "allgather_bucket_size": 2_000_000, **zero},
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": case.get("bf16", False)},
    }
    optimizer = (deepspeed.ops.adam.DeepSpeedCPUAdam if case.get("cpu_adam") else torch.optim.AdamW)(groups, lr=1e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if name == "resumed":
        assert engine.load_checkpoint(str(folder / "saved"))[0]
    for step in range(engine.global_steps, LAST):
        rows = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(step))[rank::ranks]
        engine.backward(engine(rows.bfloat16() if case.get("bf16") else rows).square().mean())
        engine.step()
        if name == "unbroken" and step + 1 == SAVED:
            engine.save_checkpoint(str(folder / "saved"))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if rank == 0:
            torch.save(torch.cat([weight.detach().flatten() for weight in model.parameters()]), folder / name)
    torch.distributed.barrier()


def on_ranks(ranks, *arguments):
    """Run `train` on forked ranks, and return whether all succeeded."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}
    children = []
    for rank in range(ranks):
        if child := os.fork():
            children.append(child)
            continue
        own = shared | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in own.items()})
        try:
            train(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return not any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419


def difference(case, folder):
    """Return the largest difference between the unbroken and the resumed weights, or the stage that failed."""
    if not on_ranks(2, case, folder, "unbroken"):
        return "training"
    if "ranks" in case and resharding.convert(folder / "saved"):
        return "converting"
    if not on_ranks(case.get("ranks", 2), case, folder, "resumed"):
        return "resuming"
    return (torch.load(folder / "unbroken") - torch.load(folder / "resumed")).abs().max().item()


torch.set_num_threads(1)  # a pool of threads does not survive a fork
for argument in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        print("difference", json.dumps(difference(json.loads(argument), Path(scratch))), flush=True)
