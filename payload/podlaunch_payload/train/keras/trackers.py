"""`report_to` for the Keras trainer. All attempts are one run."""

import importlib
import os
from collections.abc import Mapping

from podlaunch_payload.train import metrics


class Trackers:
    """Logs to TensorBoard and W&B, under the same names as Trainer does."""

    def __init__(self, names: list[str], steps_done: int) -> None:
        self._board = self._wandb = None
        if "tensorboard" in names:
            folder = os.path.join(os.environ.get("LAUNCH_OUTPUT_DIR", "."), "tensorboard")
            self._board = importlib.import_module("tensorboardX").SummaryWriter(folder, purge_step=steps_done + 1)
        if "wandb" in names:
            metrics.name_wandb_run()
            self._wandb = importlib.import_module("wandb").init()
            # W&B's own step counter cannot go back, and a resumed run's step does.
            self._wandb.define_metric("*", step_metric="train/global_step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        named = {
            name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": values[name] for name in values
        }
        if self._board:
            for name, value in named.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()
        if self._wandb:
            self._wandb.log(named | {"train/global_step": step})

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
