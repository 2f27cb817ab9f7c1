"""Stands in for a CUDA build of torch in the all-reduce's task. The job's variables say how the GPUs behave."""

import json
import os
import queue
import sys
from pathlib import Path
from types import SimpleNamespace

version = SimpleNamespace(cuda="13.0")


def _spawn(_function, arguments, count):
    request, results = arguments
    with Path(os.environ["SIGNALS"], "all-reduces").open("a") as log:
        print(json.dumps({"request": request, "env": dict(os.environ)}), file=log)
    if error := os.environ.get("NCCL_FAKE_ERROR"):
        raise RuntimeError(error)
    print("NCCL version 2.28.9+cuda13.0")
    for _ in range(count):
        results.put({"computing": 0.01, "seconds": float(os.environ["NCCL_FAKE_SECONDS"]), "is_right": True})


multiprocessing = SimpleNamespace(spawn=_spawn, get_context=lambda _: SimpleNamespace(SimpleQueue=queue.SimpleQueue))
sys.modules["torch.multiprocessing"] = multiprocessing
