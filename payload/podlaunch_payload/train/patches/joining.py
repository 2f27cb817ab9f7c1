"""Makes a job's ranks train together, and fails a job in which each rank would train alone.

Loaded while torch and accelerate are being imported, so nothing here imports them at the top.
"""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from podlaunch_payload.errors import InputError

# Set by the engines whose whole purpose is one process group. Under `plain`, hosts may work separately.
MUST_JOIN_VARIABLE = "LAUNCH_RANKS_MUST_JOIN"
# torch sorts its loaders by this number, which no other may have. Its own for `cpu` has 10.
_CPU_LOADER_PRIORITY = 11


def join_ranks_on_cpu(accelerate_state: ModuleType) -> None:
    """Make accelerate join the ranks where it finds no accelerator. By itself it does so only when given `cpu=True`."""
    state_class = accelerate_state.PartialState
    choose_backend = getattr(state_class, "_prepare_backend", None)
    if choose_backend is None:  # in another version, `require_joined_ranks` still catches ranks that train alone
        return

    @functools.wraps(choose_backend)
    def choose_distributed_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, distributed_type = choose_backend(self, cpu, *args, **kwargs)
        if distributed_type != "NO" or _world_size() == 1:
            return backend, distributed_type
        if not cpu:
            require_gpu()
        return choose_backend(self, True, *args, **kwargs)

    state_class._prepare_backend = choose_distributed_backend


def load_onto_numbered_cpus(serialization: ModuleType) -> None:
    """Make `torch.load` accept the device `cpu:0`, which accelerate gives to joined CPU ranks and Trainer passes on."""

    def keep_on_cpu(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    serialization.register_package(_CPU_LOADER_PRIORITY, lambda _: None, keep_on_cpu)


def require_gpu() -> None:
    """Raise if the environment was made for GPUs and torch finds none, since training on CPUs is very slow."""
    if os.environ.get("DS_ACCELERATOR") == "cuda" and not importlib.import_module("torch").cuda.is_available():
        raise InputError(
            "the `cuda` environment finds no GPU here. It needs NVIDIA's driver 580 or later: see nvidia-smi. "
            "To train on CPUs, set `environment: cpu`."
        )


def require_joined_ranks(torch_optimizer: ModuleType) -> None:
    """Make an optimizer's step fail in a rank that has not joined the others.

    An optimizer step distinguishes training from work that ranks may do separately, such as generating or tokenizing.
    """
    optimizer_class = torch_optimizer.Optimizer
    construct = optimizer_class.__init__

    @functools.wraps(construct)
    def construct_with_check(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if _is_alone() and hasattr(self, "register_step_pre_hook"):
            self.register_step_pre_hook(_refuse_to_step_alone)

    optimizer_class.__init__ = construct_with_check


def _refuse_to_step_alone(*_: Any) -> None:
    if _is_alone():
        raise InputError(
            f"the job's {_world_size()} ranks never joined, so each would train a model of its own on all the data. "
            "Call torch.distributed.init_process_group() and wrap the model in DistributedDataParallel, or use "
            "accelerate or Trainer. If they are meant to train separately, use `engine: plain`, or have the script set "
            "WORLD_SIZE to 1."
        )


def _is_alone() -> bool:
    distributed = sys.modules["torch"].distributed
    # torch_xla joins its ranks without a process group.
    return _world_size() > 1 and "torch_xla" not in sys.modules and not distributed.is_initialized()


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)
