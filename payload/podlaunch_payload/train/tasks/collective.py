"""The task that times an all-reduce over all devices, and a matrix product on each device of this host."""

import datetime
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from podlaunch_payload import startup
from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import devices
from podlaunch_payload.train import tpu_lock
from podlaunch_payload.train.tasks import messages

_TIMEOUT = datetime.timedelta(seconds=90)


def _best_seconds(work: Callable[[], object], wait: Callable[[], object]) -> float:
    """Return the shortest of several times that `work` takes, counting until `wait` returns."""
    times = []
    for _ in range(5):  # the first compiles or connects
        began = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def _run_rank(slot: int, request: messages.CollectiveRequest, results: Any) -> None:
    startup.install()
    import torch
    import torch.distributed as distributed

    has_gpu, ranks = request["kind"] == "gpu", request["ranks"]
    device = torch.device(f"cuda:{slot}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    wait = torch.cuda.synchronize if has_gpu else lambda: None
    backend = "nccl" if has_gpu else "gloo"
    distributed.init_process_group(backend, rank=request["first_rank"] + slot, world_size=ranks, timeout=_TIMEOUT)
    square = torch.ones((4096 if has_gpu else 768,) * 2, device=device)
    values = torch.zeros(request["bytes"] // 4, device=device)
    computing = _best_seconds(lambda: square @ square, wait)
    seconds = _best_seconds(lambda: distributed.all_reduce(values.fill_(1)), wait)
    results.put({"computing": computing, "seconds": seconds, "is_right": bool(values.eq(ranks).all())})
    distributed.barrier()
    distributed.destroy_process_group()


def _with_torch(request: messages.CollectiveRequest) -> list[messages.RankTimes]:
    """Run one process for each slot. Return no ranks if GPUs are requested and torch was built without CUDA."""
    import torch.multiprocessing

    if request["kind"] == "gpu" and not torch.version.cuda:
        return []
    if request["kind"] == "cpu":
        from podlaunch_payload.agent.jobenv import interface_of  # it needs psutil, which a user's lock may lack

        if interface := interface_of(request["address"]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_run_rank, (request, results), request["slots"])
    return [results.get() for _ in range(request["slots"])]


def _with_xla(request: messages.CollectiveRequest) -> list[messages.RankTimes]:
    """Time the sum of rows that lie on different devices, which XLA computes with an all-reduce."""
    import torch
    import torch_xla
    import torch_xla.distributed.spmd as xs

    from podlaunch_payload.train.xla import hosts, start

    start.join(0, 1)
    count = request["ranks"]
    rows = torch.ones(count, request["bytes"] // 4 // count).to(torch_xla.device())
    xs.mark_sharding(rows, xs.Mesh(list(range(count)), (count,), ("all",)), ("all", None))
    sums: list[Any] = []

    def reduce() -> None:
        sums[:] = [rows.sum(0)]

    seconds = _best_seconds(reduce, lambda: torch_xla.sync(wait=True))
    is_right = bool(sums[0].cpu().eq(count).all())
    hosts.disconnect()
    return [{"computing": 0, "seconds": seconds, "is_right": is_right}]


def _with_jax(request: messages.CollectiveRequest) -> list[messages.RankTimes]:
    """Time the sum of one row from each device, with the result replicated on all of them."""
    startup.install()  # which joins the hosts, as for a job
    import jax
    import numpy
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh, count = Mesh(numpy.array(jax.devices()), ("all",)), request["ranks"]
    row = numpy.ones((1, request["bytes"] // 4), numpy.float32)
    rows = jax.make_array_from_callback((count, row.size), NamedSharding(mesh, PartitionSpec("all")), lambda _: row)
    add_up = jax.jit(lambda values: values.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    seconds = _best_seconds(lambda: add_up(rows).block_until_ready(), lambda: None)
    is_right = bool((numpy.asarray(add_up(rows).addressable_data(0)) == count).all())
    return [{"computing": 0, "seconds": seconds, "is_right": is_right}]


def main(request: messages.CollectiveRequest) -> messages.CollectiveReply:
    if request["kind"] == "tpu":
        tpu_lock.claim(devices.tpu_lock_file())
    ranks = {"torch": _with_torch, "torch_xla": _with_xla, "jax": _with_jax}[request["library"]](request)
    # These are the names of NCCL's EFA plugin. With any other name, the job has chosen not to use EFA.
    uses_efa = os.environ.get("NCCL_NET", "").lower() in ("libfabric", "aws libfabric", "ofi")
    return {"ranks": ranks, "efa_cards": devices.efa_cards() if uses_efa else 0}


if __name__ == "__main__":
    # NCCL and gloo write to standard output from C, also while Python exits, and the result has to be its last line.
    _result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        print(messages.COLLECTIVE.serve(main), file=_result, flush=True)
    except InputError as _error:
        sys.exit(f"error: {_error}")
