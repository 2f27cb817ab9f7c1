"""Finds the metrics and the final model of a script's own loop, in its calls of trackers and of `save_pretrained`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from podlaunch_payload.agent import final_model, rank_saves
from podlaunch_payload.startup import guard
from podlaunch_payload.train.frameworks import loop

_MODEL = "collecting its final model as model/"


def patch_tensorboard(module: ModuleType) -> None:
    """Record what `SummaryWriter.add_scalar` is given, in torch or in tensorboardX."""
    writer_class = module.SummaryWriter
    add_scalar = writer_class.add_scalar

    @functools.wraps(add_scalar)
    def add_and_record(
        self: Any, tag: Any, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        result = add_scalar(self, tag, scalar_value, global_step, *args, **kwargs)
        if own := loop.current():
            own.log({tag: scalar_value}, global_step)
        return result

    writer_class.add_scalar = add_and_record


def patch_wandb(module: ModuleType) -> None:
    """Record what `Run.log` is given. `wandb.log` is that method of the current run."""
    run_class = module.Run
    log = run_class.log

    @functools.wraps(log)
    def record_and_log(self: Any, data: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
        if own := loop.current():
            own.log(data, step)  # first, because wandb may add to the dictionary
        return log(self, data, step, *args, **kwargs)

    run_class.log = record_and_log


def patch_model(module: ModuleType) -> None:
    model_class = module.PreTrainedModel
    model_class.save_pretrained = _recording_the_model(model_class.save_pretrained)


def patch_peft_model(module: ModuleType) -> None:
    model_class = module.PeftModel
    model_class.save_pretrained = _recording_the_model(model_class.save_pretrained)


@contextlib.contextmanager
def saving_model(model: Any, directory: str | os.PathLike[str]) -> Iterator[None]:
    """Make the weights that the block writes the run's model, if they are the trained ones and no step follows."""
    if not (own := loop.current_for_models()):
        yield
        return
    before = None
    with guard.bookkeeping("torch", _MODEL):
        if own.is_recognised and rank_saves.global_rank() == 0 and own.has_trained(model):
            before = final_model.stamps_in(root := Path(directory).absolute())
    # A model may be written with torch.distributed.checkpoint, and is no checkpoint for that.
    with loop.unobserved(), rank_saves.ignored():
        yield
    if before is not None:
        written = [name for name, stamp in final_model.stamps_in(root).items() if before.get(name) != stamp]
        own.has_saved_model |= final_model.record(own.folder, root, written)


def _recording_the_model(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_pretrained)
    def save_and_record(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        with saving_model(self, save_directory):
            return save_pretrained(self, save_directory, *args, **kwargs)

    return save_and_record
