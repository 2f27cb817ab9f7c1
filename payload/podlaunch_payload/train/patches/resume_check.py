"""Fails a resume that leaves any trained weight unloaded. Trainer only warns, and keeps the base weight."""

import copy
import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import releases


def require_every_weight(module: ModuleType) -> None:
    """Make Trainer fill the trained weights with NaN before it loads a checkpoint, and raise if any NaN remains."""
    trainer_class = module.Trainer
    load = trainer_class._load_from_checkpoint

    @functools.wraps(load)
    def load_and_check(self: Any, resume_from_checkpoint: str, model: Any = None, *args: Any, **kwargs: Any) -> None:
        checkpoint = resume_from_checkpoint
        if model is not None:  # wrapped by torch's FSDP, whose loading is strict
            load(self, checkpoint, model, *args, **kwargs)
            return
        # Marking the weights themselves works whatever a file calls them.
        left_out = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        trained = {
            name: weight
            for name, weight in self.model.named_parameters()
            if weight.requires_grad and name not in left_out
        }
        with torch.no_grad():
            for weight in trained.values():
                weight.fill_(torch.nan)
        load(self, checkpoint, None, *args, **kwargs)
        if _still_marked(self.model, trained):
            load_rest = _load_first_adapter if getattr(self.model, "peft_config", None) else _load_renamed
            load_rest(self.model, checkpoint)
        if unloaded := _still_marked(self.model, trained):
            raise InputError(
                f"{checkpoint} leaves {len(unloaded)} of {len(trained)} trained weights unloaded or NaN, among them "
                f"{unloaded[0]}. Resume with the model that saved it, or from an earlier checkpoint with "
                "`launch resume --step`."
            )

    trainer_class._load_from_checkpoint = load_and_check


def _still_marked(model: Any, trained: dict[str, Any]) -> list[str]:
    """Return the names of the trained weights that still hold a NaN."""
    current = dict(model.named_parameters())
    marks = {name: current[name].isnan().any() for name in trained if name in current}
    return [name for name, is_marked in zip(marks, _read_flags(list(marks.values())), strict=True) if is_marked]


def _read_flags(flags: list[Any]) -> list[bool]:
    """Return the tensors' values in one read, since on XLA each read would be a separate program."""
    return list(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()) if flags else []


def _load_first_adapter(model: Any, checkpoint: str) -> None:
    """Load the adapter named `default`. An older Trainer loads only the others, if the checkpoint has any."""
    has_several = any(Path(checkpoint).glob("*/adapter_config.json"))
    if has_several and "default" in model.peft_config and Path(checkpoint, "adapter_config.json").exists():
        model.load_adapter(checkpoint, "default", is_trainable=True)


def _load_renamed(model: Any, checkpoint: str) -> None:
    """Load weights that are saved under an architecture's older names, which only from_pretrained translates."""
    if not hasattr(model, "from_pretrained"):
        return
    precision = releases.loading_options(dtype=model.dtype)
    try:
        saved, report = type(model).from_pretrained(
            checkpoint, config=copy.deepcopy(model.config), output_loading_info=True, **precision
        )
    except (OSError, ValueError, RuntimeError):
        return  # the caller reports the weights that are still unloaded
    loaded = {name: value for name, value in saved.state_dict().items() if name not in report["missing_keys"]}
    model.load_state_dict(loaded, strict=False)
