"""Makes a run's attempts one run in TensorBoard and in Weights & Biases, or one for each stage."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import transformers

from podlaunch_payload.startup import guard
from podlaunch_payload.train import metrics

ONE_RUN = "one run in TensorBoard and W&B for all attempts"


def continue_one_run(trainer: Any, stage: int) -> None:
    """Make the Trainer's trackers continue the earlier attempts' run. Call this before training opens them."""
    if "LAUNCH_RUN_ID" not in os.environ:
        return
    handler = trainer.callback_handler
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, _History)]
    for callback in handler.callbacks:
        class_names = {cls.__name__ for cls in type(callback).__mro__}
        if "WandbCallback" in class_names:
            metrics.name_wandb_run(stage)
        if (
            "TensorBoardCallback" in class_names
            and callback.tb_writer is None
            and not _has_folder(callback, trainer.args)
        ):
            handler.callbacks = [_History(callback, stage), *handler.callbacks]


def _has_folder(board: Any, args: Any) -> bool:
    """Return whether the script has chosen TensorBoard's folder. transformers 4 has that in its arguments."""
    if hasattr(board, "logging_dir"):
        return bool(board.logging_dir)
    return bool(args.logging_dir) and Path(args.logging_dir).parent != Path(args.output_dir, "runs")


class _History(transformers.TrainerCallback):  # type: ignore[misc]
    """Writes the checkpoint's history to TensorBoard first, since earlier events may have been lost with a host."""

    def __init__(self, board: Any, stage: int) -> None:
        self._board, self._stage = board, stage

    @guard.bookkeeping("transformers", ONE_RUN)
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero or self._board.tb_writer:
            return
        folder = os.path.join(os.environ["LAUNCH_OUTPUT_DIR"], "tensorboard")
        if self._stage > 1:
            folder = os.path.join(folder, f"stage-{self._stage}")
        # With a step to purge from, TensorBoard drops what earlier attempts wrote.
        self._board.tb_writer = self._board._SummaryWriter(log_dir=folder, purge_step=0)
        for record in state.log_history:
            logs = {name: value for name, value in record.items() if name != "step"}
            self._board.on_log(args, dataclasses.replace(state, global_step=record["step"]), control, logs=logs)
