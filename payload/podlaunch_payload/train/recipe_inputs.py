"""The names of the files and models that a recipe reads."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from podlaunch_payload.errors import InputError

TEMPLATE_ARGUMENT = "chat_template_path"
# The names under which a recipe's files are put on the hosts. Stored runs hold them, so they cannot change.
MODEL_INPUT, DATA_INPUT, EVAL_INPUT = "train.model", "train.data", "train.eval"
TEMPLATE_INPUT = "train.args.chat_template_path"
TEACHER_INPUT, REWARDS_INPUT = "train.teacher", "train.rewards"
TEACHER_REVISION = "teacher_model_revision"


class NamedModel(NamedTuple):
    """A model that a recipe names. `key` is the job's key for it, and the name of its input."""

    key: str
    location: str
    revision: str | None
    needs_weights: bool

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Make an error about a teacher name the teacher's keys. The code that reads models names the base model's."""
        try:
            yield
        except InputError as error:
            if self.key != TEACHER_INPUT:
                raise
            key, colon, problem = str(error).partition(": ")
            keys = {MODEL_INPUT: TEACHER_INPUT, "train.revision": f"train.args.{TEACHER_REVISION}"}
            raise InputError(keys.get(key, key) + colon + problem.replace(", or set `method: scratch`", "")) from None
