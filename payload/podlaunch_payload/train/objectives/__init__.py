"""The table of objectives: what a job can train the model to do. `train.objective` chooses one."""

from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.train.objectives.sft import SupervisedTuning

OBJECTIVES: dict[str, Objective] = {objective.name: objective for objective in (SupervisedTuning(),)}
# Stored runs leave the key out when it has this value, so the default can never change.
DEFAULT = SupervisedTuning.name
