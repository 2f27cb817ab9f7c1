"""Settles a Trainer's arguments for the XLA engines. Loaded while transformers is being imported."""

import json
import os
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.xla import DEVICES_VARIABLE, MODE_VARIABLE, SPAWN, SPMD


def patch(arguments_class: Any) -> None:
    """Under SPMD every host takes itself for rank 0 of 1, and would write all that the first does."""
    if os.environ[MODE_VARIABLE] == SPMD and os.environ["LAUNCH_WORKER"] != "0":
        arguments_class.should_save = property(lambda self: bool(self.save_on_each_node))


def has_global_batch(arguments: Any) -> bool:
    """True of a script that asks for FSDPv2 itself: it was written for SPMD, where Trainer's batch is the pod's.

    Also true of arguments that have been settled, from which others are often made.
    """
    return bool(_fsdp_config(arguments).get("xla_fsdp_v2"))


def configure_sharding(arguments: Any) -> None:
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
    if isinstance(config, str):
        config = json.loads(config if config.lstrip().startswith("{") else Path(config).read_text())
    return dict(config)
