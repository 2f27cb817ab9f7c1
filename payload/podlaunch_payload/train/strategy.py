"""`train.strategy`: how DeepSpeed shards and offloads a model. Light: the launcher checks it too."""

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
_FROM_TRAINER: dict[str, Any] = {
    ZERO: {"stage": 0},  # accelerate needs the section
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
# A group's gradients pass through the GPU in fp32, and DeepSpeed's default would take 4 GB there.
GROUP_SIZE = 250_000_000
# Buffers for a layer's weights, and for the next one's that are fetched ahead. DeepSpeed's five run out.
PARAMETER_BUFFERS = 24


class Strategy(Section):
    zero_stage: Annotated[int, Field(ge=1, le=3)] | None = setting(
        "The ZeRO stage. The default is 2, or 3 if the offloading needs it.", None
    )
    offload_optimizer: Offload = setting("Where the optimizer's state is offloaded to.", "none")
    offload_param: Offload = setting("Where the weights are offloaded to.", "none")
    # A path, until it is settled.
    deepspeed: str | dict[str, Any] | None = setting(
        "Your own DeepSpeed JSON file. It cannot be combined with the other keys of `strategy`.", None
    )

    def config(self) -> dict[str, Any]:
        """DeepSpeed's, but for what only the host knows."""
        own = self.own_config()
        config = copy.deepcopy(_FROM_TRAINER) | ({ZERO: self._zero()} if own is None else own)
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {}).setdefault("enabled", "auto")
        if stage_of(config) == 3:  # or the saved model would be empty
            config[ZERO][GATHER] = True
        elif own is not None:  # DeepSpeed ignores it below stage 3, and so must a plan
            config[ZERO].pop("offload_param", None)
        return config

    def own_config(self) -> dict[str, Any] | None:
        """Returns the user's configuration in one spelling. A stored run may hold it as it was written."""
        return reading.normalized(self.deepspeed) if isinstance(self.deepspeed, dict) else None

    def _zero(self) -> dict[str, Any]:
        needs_three = self.offload_param != "none" or self.offload_optimizer == "nvme"
        zero: dict[str, Any] = {"stage": self.zero_stage or (3 if needs_three else 2), "reduce_bucket_size": "auto"}
        if zero["stage"] == 3:
            zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
            zero["sub_group_size"] = GROUP_SIZE
        for key in OFFLOADS:
            if (device := getattr(self, key)) != "none":
                zero[key] = {"device": device, "pin_memory": True}
        return zero


def stage_of(config: dict[str, Any]) -> int:
    return int(config.get("zero_optimization", {}).get("stage", 0))


def offload_of(config: dict[str, Any], key: str) -> str:
    return str((config.get("zero_optimization", {}).get(key) or {}).get("device", "none"))


def ops_for(config: dict[str, Any]) -> list[str]:
    """The compiled parts of DeepSpeed that a configuration loads."""
    offloads = [offload_of(config, key) for key in OFFLOADS]
    optimizer = config.get("optimizer") or {}
    is_adam = str(optimizer.get("type")).lower() in ("adam", "adamw")
    is_fused = is_adam and not optimizer.get("params", {}).get("torch_adam")
    keeps_trainers = not optimizer and config.get("zero_force_ds_cpu_optimizer") is False
    adam = ["cpu_adam"] * (not keeps_trainers) if offloads[0] != "none" else ["fused_adam"] * is_fused
    return adam + ["async_io"] * ("nvme" in offloads)


def place_on_disk(config: dict[str, Any], folder: Path, largest_shard: int) -> None:
    """Whatever path a configuration names, it is this host's scratch disk that is fast and large."""
    for key in OFFLOADS:
        if offload_of(config, key) == "nvme":
            config["zero_optimization"][key]["nvme_path"] = str(folder)
    if offload_of(config, "offload_param") == "nvme":
        buffers = {"buffer_size": largest_shard, "buffer_count": PARAMETER_BUFFERS}
        config["zero_optimization"]["offload_param"] = buffers | config["zero_optimization"]["offload_param"]


def settle(strategy: Strategy, document: Document) -> Strategy:
    """A file of the user's is read into the job, so that every attempt has it."""
    if strategy.deepspeed is not None:
        if strategy != Strategy(deepspeed=strategy.deepspeed):
            raise document.error((*_KEYS, "deepspeed"), "settles the whole strategy. Remove the other keys here.")
        try:
            strategy = Strategy(deepspeed=read_config(strategy.deepspeed, document.path.parent))
        except InputError as error:
            raise document.error((*_KEYS, "deepspeed"), str(error)) from None
    config = strategy.config()
    for key, needing_three in (("offload_optimizer", ("nvme",)), ("offload_param", ("cpu", "nvme"))):
        if (place := offload_of(config, key)) in needing_three and stage_of(config) < 3:
            keys = (*_KEYS, key) if strategy.deepspeed is None else (*_KEYS, "deepspeed", ZERO, key)
            raise document.error(keys, f"{place} needs ZeRO stage 3. Set that, or remove this.")
    return strategy


def read_config(given: str | dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a DeepSpeed configuration with one spelling for each setting."""
    return reading.read(given, folder)
