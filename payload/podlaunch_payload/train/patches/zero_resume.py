"""Fixes DeepSpeed's resume: with the optimizer offloaded, on another number of ranks, and on a newer torch."""

import contextlib
import copy
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from podlaunch_payload.startup import guard
from podlaunch_payload.train.patches import old_deepspeed

# The file by which DeepSpeed finds a universal checkpoint, which any number of ranks can load.
UNIVERSAL_POINTER = "latest_universal"
_ANY_OBJECTS, _ONLY_WEIGHTS = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def patch_engine(deepspeed: ModuleType) -> None:
    """Make `load_checkpoint` restore all of a ZeRO optimizer's state."""
    engine_class = deepspeed.DeepSpeedEngine
    load = engine_class.load_checkpoint

    @functools.wraps(load)
    def load_all_state(self: Any, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(("tag", "load_module_strict", "load_optimizer_states"), args, strict=False)) | kwargs
        wants_optimizer = options.get("load_optimizer_states", True) and not options.get("load_module_only")
        stock_load = functools.partial(load, self, load_dir, *args, **kwargs)
        pointer = Path(load_dir) / "latest"
        tag = options.get("tag")
        if not tag and pointer.exists():
            tag = pointer.read_text().strip()
        if not (wants_optimizer and tag and self.zero_optimization()):
            return stock_load()
        if not options.get("tag") and (Path(load_dir) / UNIVERSAL_POINTER).exists():
            loaded = _load_universal(self, stock_load)
        elif _skips_optimizer_file(self):
            loaded = _load_with_nvme(self, Path(load_dir) / str(tag), stock_load)
        else:
            loaded = stock_load()
        with guard.bookkeeping("deepspeed", "exact resume"):
            _restore_step_counts(getattr(self.optimizer, "optimizer", None))  # an engine for inference has none
        return loaded

    engine_class.load_checkpoint = reading_pickled_objects()(load_all_state)


@contextlib.contextmanager
def reading_pickled_objects() -> Iterator[None]:
    """Let `torch.load` read DeepSpeed's own classes from a checkpoint, in this process and in those that it starts.

    Since torch 2.6 it reads only tensors unless it is asked to, and DeepSpeed asks only since 0.16. The variable has no
    effect on a call that says which it wants.
    """
    if os.environ.keys() & {_ANY_OBJECTS, _ONLY_WEIGHTS}:  # the job has chosen
        yield
        return
    os.environ[_ANY_OBJECTS] = "1"
    warnings.filterwarnings("ignore", message=f"Environment variable {_ANY_OBJECTS} detected")
    try:
        yield
    finally:
        os.environ.pop(_ANY_OBJECTS, None)


def _skips_optimizer_file(engine: Any) -> bool:
    """Return whether DeepSpeed would load only the swap files of an optimizer on NVMe, as it does since 0.18."""
    is_on_nvme = getattr(engine.optimizer, "swap_optimizer", False)
    return bool(is_on_nvme) and old_deepspeed.release(sys.modules["deepspeed"]) >= (0, 18)


def _restore_step_counts(optimizer: Any) -> None:
    """Give each group its own step count. Loaded from a universal checkpoint, they share one tensor and all add to it.

    CPU Adam also keeps a running power of its betas, which rounds differently from a power that is computed at once.
    So this replays the earlier steps on dummy tensors. In older releases a step's second update computes the power
    anew, so that one is replayed too.
    """
    import torch

    is_cpu_adam = hasattr(optimizer, "ds_opt_adam")
    with_step = [state for state in getattr(optimizer, "state", {}).values() if "step" in state]
    for state in with_step:
        state["step"] = int(state["step"]) if is_cpu_adam else copy.deepcopy(state["step"])
    if is_cpu_adam and with_step:
        for group in optimizer.param_groups:
            group.setdefault("bias_correction", True)  # absent if torch's Adam wrote the checkpoint
        group, dummies = optimizer.param_groups[0], [torch.zeros(1) for _ in range(4)]
        for step in range(1, with_step[0]["step"] + 1):
            for _ in with_step[:2]:
                optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0, *group["betas"], 1, 0, True, *dummies)


def _load_universal(engine: Any, load: Any) -> Any:
    """Load a universal checkpoint, and keep each group's own weight decay.

    Under ZeRO-3, DeepSpeed gives every group the first group's settings, and so would decay norms and biases too.
    """
    decays = [group.get("weight_decay") for group in engine.optimizer.param_groups]
    engine._config.load_universal_checkpoint = True
    try:
        loaded = load()
    finally:
        engine._config.load_universal_checkpoint = False
    for group, decay in zip(engine.optimizer.param_groups, decays, strict=True):
        if decay is not None:
            group["weight_decay"] = decay
    return loaded


def _load_with_nvme(engine: Any, folder: Path, load: Any) -> Any:
    """Load a checkpoint whose optimizer was offloaded to NVMe.

    DeepSpeed copies the swap files back, and never reads the optimizer's own file. So it loses the step counts, the
    learning rate, the loss scale, and every group too small to be swapped. Nor does it know that the moments are on
    disk: it starts them at zero, and writes the zeros over the files.
    """
    import torch

    zero, rank = engine.optimizer, torch.distributed.get_rank(engine.optimizer.dp_process_group)
    model_rank = 0 if engine.mpu is None else engine.mpu.get_model_parallel_rank()
    model_rank = getattr(engine, "checkpoint_mp_rank", model_rank)  # since 0.20
    paths = list(folder.glob(f"*zero_pp_rank_{rank}_mp_rank_{model_rank:02}_optim_states.pt"))
    if not paths or not (folder / "offloaded_tensors").is_dir():
        raise RuntimeError(f"{folder} was not saved by rank {rank} with the optimizer on NVMe, so it cannot be loaded.")
    saved = torch.load(paths[0], map_location="cpu", weights_only=False)["optimizer_state_dict"]
    masters, saved_masters = zero.fp32_partitioned_groups_flat, saved["fp32_flat_groups"]
    # The ids name the swap files.
    if saved["partition_count"] != zero.partition_count or _ids(masters) != _ids(saved_masters):
        raise RuntimeError(f"{folder} was saved with other ranks or another sub_group_size, so it cannot be loaded.")

    # First, since loading sets the model's weights from these.
    for index, (master, saved_master) in enumerate(zip(masters, saved_masters, strict=True)):
        if not zero._swappable_optimizer_subgroup(index):
            master.data.copy_(saved_master.data)
    loaded = load()

    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(zero, name, saved[name])
    zero._set_fp32_optimizer_param_groups()
    zero.optimizer.load_state_dict(saved["optimizer_state_dict"])
    zero._clear_fp32_optimizer_param_groups()
    for index, master in enumerate(masters):
        if zero._swappable_optimizer_subgroup(index):
            _register_moments(zero, master)
    return loaded


def _register_moments(zero: Any, master: Any) -> None:
    """Tell the swapper which of a group's moments are on disk. Those were saved as empty tensors."""
    import torch

    swapper = zero.optimizer_swapper
    moments = {name: value for name, value in zero.optimizer.state[master].items() if torch.is_tensor(value)}
    on_disk = []
    for name, moment in moments.items():
        if moment.numel() == 0:
            moment.ds_id = f"{name}-{master.ds_id}"
            on_disk.append(moment)
    if on_disk:
        swapper.swap_params_info[swapper.parameter_id(master)].add_state_tensors(on_disk)


def _ids(masters: list[Any]) -> list[Any]:
    return [getattr(master, "ds_id", None) for master in masters]
