"""Fixes DeepSpeed's resume: with the optimizer offloaded, and from a checkpoint of another number of ranks."""

import copy
import functools
from pathlib import Path
from typing import Any

from podlaunch_payload import startup

# The file by which DeepSpeed finds a universal checkpoint, which any number of ranks can load.
UNIVERSAL_POINTER = "latest_universal"


def patch_engine(engine_class: Any) -> None:
    """Make `load_checkpoint` restore all of a ZeRO optimizer's state."""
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
        elif _offloads_to_nvme(self):
            loaded = _load_with_nvme(self, Path(load_dir) / str(tag), stock_load)
        else:
            loaded = stock_load()
        with startup.explaining_missing_names("deepspeed"):
            _restore_step_counts(self.optimizer.optimizer)
        return loaded

    engine_class.load_checkpoint = load_all_state


def _offloads_to_nvme(engine: Any) -> bool:
    with startup.explaining_missing_names("deepspeed"):
        return bool(engine.zero_nvme_offload_optimizer())


def _restore_step_counts(optimizer: Any) -> None:
    """Give each group its own step count. Loaded from a universal checkpoint, they share one tensor and all add to it.

    CPU Adam also keeps a running power of its betas, which rounds differently from a power that is computed at once.
    So this replays the earlier steps on dummy tensors.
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
    paths = list(folder.glob(f"*zero_pp_rank_{rank}_mp_rank_{engine.checkpoint_mp_rank:02}_optim_states.pt"))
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
