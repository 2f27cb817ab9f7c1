"""Adapts a Trainer's arguments to the XLA engines. This is loaded while transformers is being imported."""

import json
import os
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.xla import DEVICES_VARIABLE, MODE_VARIABLE, SPAWN, SPMD


def save_on_worker_0_only(arguments_class: Any) -> None:
    """Keep the other hosts from saving under SPMD, where every host is rank 0 of 1."""
    if os.environ[MODE_VARIABLE] == SPMD and os.environ["LAUNCH_WORKER"] != "0":
        arguments_class.should_save = property(lambda self: bool(self.save_on_each_node))


def has_global_batch(arguments: Any) -> bool:
    """Return whether the batch sizes are those of the whole pod, and not of one device.

    They are if a script asks for FSDPv2 itself, since it was then written for SPMD. They also are after
    `configure_sharding`, and new arguments are often made from such finished ones.
    """
    return bool(_fsdp_config(arguments).get("xla_fsdp_v2"))


def configure_sharding(arguments: Any) -> None:
    """Refuse an FSDP version that the engine cannot run. Under SPMD, turn FSDPv2 on and make the batch the pod's."""
    config = _fsdp_config(arguments)
    if os.environ[MODE_VARIABLE] == SPAWN:
        if config.get("xla_fsdp_v2"):
            raise InputError(f"xla_fsdp_v2 needs one process on each host. Use `engine: {SPMD}`.")
        return
    if config.get("xla") and not config.get("xla_fsdp_v2"):
        raise InputError(f"FSDP v1 needs a process on each chip. Use `engine: {SPAWN}`, or set xla_fsdp_v2.")
    if not has_global_batch(arguments):
        devices = int(os.environ[DEVICES_VARIABLE])
        arguments.per_device_train_batch_size *= devices
        arguments.per_device_eval_batch_size *= devices
    # Without FSDPv2, every device would do the whole of the work.
    arguments.fsdp, arguments.fsdp_config = True, config | {"xla": True, "xla_fsdp_v2": True}


def _fsdp_config(arguments: Any) -> dict[str, Any]:
    config = arguments.fsdp_config or {}
    if isinstance(config, str):  # JSON, or the path of a JSON file
        config = json.loads(config if config.lstrip().startswith("{") else Path(config).read_text())
    return dict(config)
