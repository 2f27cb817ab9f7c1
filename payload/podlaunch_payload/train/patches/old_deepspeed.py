"""Makes older releases of DeepSpeed start and train as the pinned one does."""

import argparse
import base64
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

RUNNER = "deepspeed.launcher.runner"
_LAUNCHER = "deepspeed.launcher.launch"


def release(deepspeed: ModuleType) -> tuple[int, int, int]:
    return deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__


def replace_runner(deepspeed: ModuleType) -> None:
    """If this process is the engine's runner and DeepSpeed is too old for its options, become the host's launcher.

    `--no_ssh` and `--node_rank` came in 0.14.5, and `--quiet` in 0.17.6. With them, the runner does nothing but start
    `deepspeed.launcher.launch`, which every release has. The choice is made here, because a URL or `setup` can install
    a release that the lock does not show.
    """
    if sys.orig_argv[1:4] == ["-P", "-m", RUNNER] and "--no_ssh" in sys.orig_argv and release(deepspeed) < (0, 17, 6):
        arguments = launcher_arguments(sys.orig_argv[4:], importlib.import_module(RUNNER).fetch_hostfile)
        os.execv(sys.executable, [sys.executable, "-P", "-m", _LAUNCHER, *arguments])


def launcher_arguments(runner_arguments: list[str], read_hostfile: Callable[[str], dict[str, int]]) -> list[str]:
    """Return the launcher's arguments for those that the engine gives the runner. Most are the same."""
    start = runner_arguments.index("--no_python")  # the rank's command follows
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--hostfile")
    parser.add_argument("--no_ssh", "--quiet", action="store_true")
    own, shared = parser.parse_known_args(runner_arguments[:start])
    slots = {host: list(range(count)) for host, count in read_hostfile(own.hostfile).items()}
    world = base64.urlsafe_b64encode(json.dumps(slots).encode()).decode()
    return [f"--world_info={world}", *shared, *runner_arguments[start:]]


def wait_for_every_gather(deepspeed: ModuleType) -> None:
    """Make ZeRO-3 gather one parameter at a time on CPUs.

    An older release starts a gather for each parameter and waits only for the last. gloo finishes them in any order, so
    now and then a step or a saved model gets uninitialized memory for a weight.
    """
    if release(deepspeed) >= (0, 20, 3) or deepspeed.get_accelerator().device_name() != "cpu":
        return
    partitioner_class = deepspeed.zero.Init
    gather = partitioner_class._allgather_params_coalesced

    @functools.wraps(gather)
    def gather_each(self: Any, param_list: list[Any], *args: Any, **kwargs: Any) -> None:
        for parameter in param_list:
            gather(self, [parameter], *args, **kwargs)

    partitioner_class._allgather_params_coalesced = gather_each


def detach_flat_weights(deepspeed: ModuleType) -> None:
    """Keep the flat copy of the weights that ZeRO-1 and ZeRO-2 make out of autograd, as later releases do.

    0.18.9 leaves it attached, and torch then refuses the first step's gather into it.
    """
    if not (0, 18, 0) <= release(deepspeed) < (0, 20, 3):
        return
    optimizer_class = importlib.import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
    flatten = optimizer_class.flatten_dense_tensors_aligned

    @functools.wraps(flatten)
    def flatten_and_detach(self: Any, *args: Any, **kwargs: Any) -> Any:
        return flatten(self, *args, **kwargs).detach()

    optimizer_class.flatten_dense_tensors_aligned = flatten_and_detach


def use_plugin_on_cpu(accelerate_state: ModuleType) -> None:
    """Make an older accelerate use DeepSpeed for a Trainer with `use_cpu`, as later releases do.

    It takes the DeepSpeed configuration and then trains with plain DDP: without a word under ZeRO-2, and with empty
    weights under ZeRO-3.
    """
    state_class, kinds = accelerate_state.AcceleratorState, accelerate_state.DistributedType
    construct = state_class.__init__

    @functools.wraps(construct)
    def construct_for_deepspeed(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        state = vars(self)
        has_plugin = state.get("deepspeed_plugin") or state.get("deepspeed_plugins")
        if has_plugin and state.get("distributed_type") == kinds.MULTI_CPU:
            state["distributed_type"] = kinds.DEEPSPEED
            accelerate_state.PartialState._shared_state["distributed_type"] = kinds.DEEPSPEED

    state_class.__init__ = construct_for_deepspeed
