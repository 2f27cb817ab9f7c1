"""The table of objectives: what a job can train the model to do. `train.objective` chooses one."""

from collections.abc import Iterable
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.columns import OPTIONAL, Columns
from podlaunch_payload.train.objectives.base import Objective, ParseContext
from podlaunch_payload.train.objectives.distill import Distillation
from podlaunch_payload.train.objectives.dpo import DirectPreference
from podlaunch_payload.train.objectives.grpo import GroupRelativePolicyOptimization
from podlaunch_payload.train.objectives.kto import KahnemanTversky
from podlaunch_payload.train.objectives.sft import SupervisedTuning

OBJECTIVES: dict[str, Objective] = {
    objective.name: objective
    for objective in (
        SupervisedTuning(),
        DirectPreference(),
        KahnemanTversky(),
        GroupRelativePolicyOptimization(),
        Distillation(),
    )
}
# Stored runs leave the key out when it has this value, so the default can never change.
DEFAULT = SupervisedTuning.name


def parse_row(objective: Objective, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Any, Columns]:
    """Have an objective parse a row. If it refuses a row that is meant for others, the error also names those."""
    try:
        return objective.parse_row(place, fields, context)
    except InputError as error:
        meant_for = [other for other in OBJECTIVES.values() if other.has_shape(fields)]
        shape = meant_for[0].shape if meant_for and objective not in meant_for else None
        # A job that maps its answers has chosen how to read them. After usable rows, a reduced one is only damaged.
        if (
            not shape
            or context.columns.keys() - {"prompt", *OPTIONAL}
            or (shape.is_reduced and context.previous_layout)
        ):
            raise
        advice = f"This row has {shape.description}: to train on such rows, use {listing(meant_for)}."
        problem, _, next_steps = str(error).partition(". ")  # the other objective is the first thing to try
        otherwise = f" Otherwise: {next_steps}" if next_steps else ""
        raise InputError(f"{problem.removesuffix('.')}. {advice}{otherwise}") from None


def listing(objectives: Iterable[Objective]) -> str:
    """Return objectives as a job chooses them, for a message."""
    return " or ".join(f"`objective: {objective.name}`" for objective in objectives)
