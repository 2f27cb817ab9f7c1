"""The job's `train.strategy` section: how DeepSpeed shards and offloads a model. The launcher imports it too."""

import copy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.dsconfig import reading
from podlaunch_payload.train.dsconfig.reading import GATHER, OFFLOADS, ZERO
from podlaunch_payload.yamlfile import Document, Section, setting

Offload = Literal["none", "cpu", "nvme"]
_KEYS = ("train", "strategy")
# The keys that every configuration needs. Trainer fills in each "auto" from its own arguments.
_FROM_TRAINER: dict[str, Any] = {
    ZERO: {"stage": 0},  # accelerate needs the section
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
# ZeRO-3's `sub_group_size`. A group's gradients pass through the GPU in fp32, which takes 4 GB with the default size.
GROUP_SIZE = 250_000_000
# The NVMe buffers for a layer's weights and the next layer's prefetched weights. DeepSpeed's default of 5 is too few.
PARAMETER_BUFFERS = 24


class Strategy(Section):
    zero_stage: Annotated[int, Field(ge=1, le=3)] | None = setting(
        "The ZeRO stage. The default is 2, or 3 if the offloading needs it.", None
    )
    offload_optimizer: Offload = setting("Where the optimizer's state is offloaded to.", "none")
    offload_param: Offload = setting("Where the weights are offloaded to.", "none")
    # A path as the user wrote it. `validate` replaces the path with the file's contents.
    deepspeed: str | dict[str, Any] | None = setting(
        "Your own DeepSpeed JSON file. It cannot be combined with the other keys of `strategy`.", None
    )

    def config(self) -> dict[str, Any]:
        """Return the DeepSpeed configuration, except for the NVMe settings that `place_on_disk` adds on a host."""
        own_config = self.own_config()
        config = copy.deepcopy(_FROM_TRAINER) | ({ZERO: self._zero()} if own_config is None else own_config)
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {}).setdefault("enabled", "auto")
        if stage_of(config) == 3:  # without gathering, the saved model would be empty
            config[ZERO][GATHER] = True
        elif own_config is not None:  # DeepSpeed ignores it below stage 3, and so must a plan
            config[ZERO].pop("offload_param", None)
        return config

    def own_config(self) -> dict[str, Any] | None:
        """Return the user's own configuration, normalized, or None. A stored run may hold it as it was written."""
        return reading.normalized(self.deepspeed) if isinstance(self.deepspeed, dict) else None

    def _zero(self) -> dict[str, Any]:
        needs_stage_3 = self.offload_param != "none" or self.offload_optimizer == "nvme"
        zero: dict[str, Any] = {"stage": self.zero_stage or (3 if needs_stage_3 else 2), "reduce_bucket_size": "auto"}
        if zero["stage"] == 3:
            zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
            zero["sub_group_size"] = GROUP_SIZE
        for key in OFFLOADS:
            device = getattr(self, key)
            if device != "none":
                zero[key] = {"device": device, "pin_memory": True}
        return zero


def stage_of(config: dict[str, Any]) -> int:
    return int(config.get(ZERO, {}).get("stage", 0))


def offload_of(config: dict[str, Any], key: str) -> str:
    """Return where `offload_optimizer` or `offload_param` puts its data: "none", "cpu" or "nvme"."""
    return str((config.get(ZERO, {}).get(key) or {}).get("device", "none"))


def ops_for(config: dict[str, Any]) -> list[str]:
    """Return the compiled DeepSpeed ops that a configuration loads."""
    optimizer = config.get("optimizer") or {}
    is_adam = str(optimizer.get("type")).lower() in ("adam", "adamw")
    is_fused = is_adam and not optimizer.get("params", {}).get("torch_adam")
    uses_trainers_optimizer = not optimizer and config.get("zero_force_ds_cpu_optimizer") is False
    ops = []
    if offload_of(config, "offload_optimizer") != "none":
        if not uses_trainers_optimizer:
            ops.append("cpu_adam")
    elif is_fused:
        ops.append("fused_adam")
    if any(offload_of(config, key) == "nvme" for key in OFFLOADS):
        ops.append("async_io")
    return ops


def place_on_disk(config: dict[str, Any], folder: Path, largest_shard: int) -> None:
    """Point NVMe offloading at `folder` on this host's scratch disk, whatever path the configuration names."""
    for key in OFFLOADS:
        if offload_of(config, key) == "nvme":
            config[ZERO][key]["nvme_path"] = str(folder)
    if offload_of(config, "offload_param") == "nvme":
        buffers = {"buffer_size": largest_shard, "buffer_count": PARAMETER_BUFFERS}
        config[ZERO]["offload_param"] = buffers | config[ZERO]["offload_param"]


def validate(strategy: Strategy, document: Document) -> Strategy:
    """Check the strategy, and return it with the user's DeepSpeed file read in, so that every attempt has that file."""
    if strategy.deepspeed is not None:
        if strategy != Strategy(deepspeed=strategy.deepspeed):
            raise document.error((*_KEYS, "deepspeed"), "decides the whole strategy. Remove the other keys here.")
        try:
            strategy = Strategy(deepspeed=reading.read(strategy.deepspeed, document.path.parent))
        except InputError as error:
            raise document.error((*_KEYS, "deepspeed"), str(error)) from None
    config = strategy.config()
    for key, stage_3_devices in (("offload_optimizer", ("nvme",)), ("offload_param", ("cpu", "nvme"))):
        place = offload_of(config, key)
        if place in stage_3_devices and stage_of(config) < 3:
            keys = (*_KEYS, key) if strategy.deepspeed is None else (*_KEYS, "deepspeed", ZERO, key)
            raise document.error(keys, f"{place} needs ZeRO stage 3. Set that, or remove this.")
    return strategy
