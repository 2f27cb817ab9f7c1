"""Writes what a script logs through a framework to `metrics.jsonl`, with the names that the live view looks for."""

import re
from collections.abc import Mapping

from podlaunch_payload.train import metrics

_TRAINING, _VALIDATION = "(train|training)", "(val|valid|validation|eval|evaluation|dev)"
# Lightning adds `_step` and `_epoch` to a name that is logged both ways, and numbers the data loaders.
_SPELLINGS = {
    "loss": re.compile(f"({_TRAINING}_loss|loss_{_TRAINING}|loss)(_step)?"),
    "eval_loss": re.compile(f"({_VALIDATION}_loss|loss_{_VALIDATION})(_epoch)?(_dataloader_idx_0)?"),
    "learning_rate": re.compile(rf"({_TRAINING}_)?(lr|learning_rate)|lr_[a-z]+(_pg1)?"),
}
_SEPARATORS = re.compile(r"[/\-. ]")


def record(step: int, values: Mapping[str, object], *, at: float | None = None, **extra: object) -> None:
    """Append the script's `values` and podlaunch's own `extra` fields as one record. Call this on one rank."""
    logged = {str(name): value for name, value in values.items()}
    if isinstance(own_step := logged.get("step"), int | float) and own_step == step:
        del logged["step"]
    # These place the record in the run, so the script's values of those names get other names.
    for name in logged.keys() & {"step", "time", "run_step"}:
        logged[f"logged_{name}"] = logged.pop(name)
    metrics.append(step, logged | usual_names(logged) | extra, at)


def usual_names(values: Mapping[str, object]) -> dict[str, object]:
    """Return `loss`, `eval_loss` and `learning_rate`, as far as `values` has them under these or other usual names."""
    found = {}
    for usual, spellings in _SPELLINGS.items():
        names = [name for name in values if spellings.fullmatch(_SEPARATORS.sub("_", name.lower()))]
        if names:
            found[usual] = values[usual if usual in names else names[0]]
    return found
