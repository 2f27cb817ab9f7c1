"""Fixes how a Trainer loads and saves adapters."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# trl's name for its frozen copy of an adapter that it continues to train.
_REFERENCE = "ref"


def keep_precision(module: ModuleType) -> None:
    """Make Trainer leave each weight's type as it was when it loads a checkpoint.

    peft converts a 16-bit adapter to 32 bits as it loads it, and trl trains QLoRA's adapter in bf16.
    """
    trainer_class = module.Trainer
    load = trainer_class._load_from_checkpoint

    @functools.wraps(load)
    def load_in_same_precision(self: Any, *args: Any, **kwargs: Any) -> None:
        is_adapter = bool(getattr(self.model, "peft_config", None))
        dtypes = {name: weight.dtype for name, weight in self.model.named_parameters() if is_adapter}
        load(self, *args, **kwargs)
        for name, weight in self.model.named_parameters():
            if dtypes.get(name, weight.dtype) != weight.dtype:
                weight.data = weight.data.to(dtypes[name])

    trainer_class._load_from_checkpoint = load_in_same_precision


@contextlib.contextmanager
def leaving_out_reference(trainer: Any) -> Iterator[None]:
    """Keep trl's reference adapter out of the models that are saved in the block. peft would put it in `ref/`."""
    model: Any = getattr(trainer, "model", None)
    adapters = list(getattr(model, "peft_config", None) or ())
    # With `ref_adapter_name`, which an older trl has, the adapter is the script's own.
    is_from_trl = hasattr(trainer, "ref_model") and not hasattr(trainer, "ref_adapter_name")
    if not (is_from_trl and _REFERENCE in adapters[1:]):
        yield
        return
    adapters.remove(_REFERENCE)
    vars(model)["save_pretrained"] = functools.partial(model.save_pretrained, selected_adapters=adapters)
    try:
        yield
    finally:
        del vars(model)["save_pretrained"]
