"""One entry of the job's `train.rewards`. It imports no heavy library, and runs none of the user's code."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from podlaunch_payload import text
from podlaunch_payload.errors import closest, nearest
from podlaunch_payload.yamlfile import Document, KeyPath, Section, setting


@dataclass(frozen=True)
class Bundled:
    """What a name of `trl.rewards` takes and needs. A test compares this with the pinned trl."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    is_factory: bool = False  # it takes the arguments, and returns the reward function
    grades_math: bool = False  # it reads the column `SOLUTION`, with the package `MATH_PACKAGE`


SOLUTION, MATH_PACKAGE = "solution", "math-verify"
BUNDLED = {
    "accuracy_reward": Bundled(grades_math=True),
    "reasoning_accuracy_reward": Bundled(optional=("reasoning_delimiters",), grades_math=True),
    "think_format_reward": Bundled(),
    "get_cosine_scaled_reward": Bundled(
        ("max_len",),
        ("min_value_wrong", "max_value_wrong", "min_value_correct", "max_value_correct"),
        is_factory=True,
        grades_math=True,
    ),
    "get_repetition_penalty_reward": Bundled(optional=("ngram_size", "max_penalty"), is_factory=True),
    "get_soft_overlong_punishment": Bundled(("max_completion_len", "soft_punish_cache"), is_factory=True),
}
# trl calls a reward function with these keywords, or reads columns of these names itself.
KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "environments")


class Reward(Section):
    function: str = setting("The name of a function in `file`, or else a name from `trl.rewards`.")
    file: str | None = setting("The Python file that defines the function.", None)
    args: dict[str, Any] = setting("Keyword arguments for the function, or for the factory in `trl.rewards`.", {})

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        """Expand the short forms `NAME` and `{NAME: ARGUMENTS}`, where a name is FILE:FUNCTION or one of trl's."""
        if isinstance(value, str):
            value = {value: {}}
        if not isinstance(value, dict) or len(value) != 1 or value.keys() & cls.model_fields.keys():
            return value
        [(name, args)] = value.items()
        if isinstance(args, str):  # YAML reads `rewards.py: exact` as a mapping
            name, args = f"{name}:{args}", {}
        file, _, function = str(name).rpartition(":")
        return {"function": function.removeprefix("trl.rewards."), "file": file or None, "args": args}

    @property
    def bundled(self) -> Bundled | None:
        return None if self.file else BUNDLED[self.function]

    @property
    def grades_math(self) -> bool:
        return self.bundled is not None and self.bundled.grades_math

    @property
    def package(self) -> str | None:
        """The package that one of trl's rewards needs, and that the bundled environments lack."""
        return MATH_PACKAGE if self.grades_math else None

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.function}" if self.file else self.function


def validate(reward: Reward, keys: KeyPath, document: Document) -> Reward:
    """Check a reward's name and arguments, and return it with its file's absolute path."""
    if taken := next((name for name in reward.args if name in KEYWORDS), None):
        raise document.error(keys, f"trl itself passes '{taken}' to the function. Give the argument another name.")
    if reward.file is None:
        _check_bundled(reward, keys, document)
        return reward
    path = Path(os.path.abspath(document.path.parent.resolve() / os.path.expanduser(reward.file)))
    if path.suffix != ".py" or not reward.function.isidentifier():
        raise document.error(keys, f"'{reward.file}:{reward.function}' is not FILE:FUNCTION, as rewards.py:exact is.")
    if not path.is_file():
        raise document.error(keys, text.missing_path(path))
    return reward.model_copy(update={"file": str(path)})


def _check_bundled(reward: Reward, keys: KeyPath, document: Document) -> None:
    name = reward.function
    if name.endswith(".py"):
        raise document.error(keys, f"name the function too, as in {name}:exact.")
    if name not in BUNDLED:
        intended = closest(name, BUNDLED)
        choices = f"Did you mean '{intended}'?" if intended else f"Those are {', '.join(BUNDLED)}."
        problem = f"{name!r:.80} is neither FILE:FUNCTION, as rewards.py:exact is, nor a name from trl.rewards."
        raise document.error(keys, f"{problem} {choices}")
    bundled = BUNDLED[name]
    known = (*bundled.required, *bundled.optional)
    for argument, value in reward.args.items():
        if argument not in known:
            advice = nearest(argument, known) if known else "It takes none."
            raise document.error(keys, f"{name} has no argument {argument!r:.80}. {advice}")
        if expected := _value_problem(argument, value):
            raise document.error(keys, f"{argument} must be {expected}, not {value!r:.60}.")
    if any(argument not in reward.args for argument in bundled.required):
        example = ", ".join(f"{argument}: N" for argument in bundled.required)
        raise document.error(keys, f"{name} needs arguments. Write it as {{{name}: {{{example}}}}}.")


def _value_problem(argument: str, value: Any) -> str | None:
    """Return what an argument of one of trl's rewards has to be, if it is something else."""
    if argument == "reasoning_delimiters":
        is_texts = isinstance(value, list) and all(isinstance(delimiter, str) for delimiter in value)
        return None if is_texts else "a list of texts"
    if type(value) not in (int, float):
        return "a number"
    if argument == "max_penalty":
        return None if value <= 0 else "0 or less"
    least = {"max_len": 1, "ngram_size": 1, "max_completion_len": 1, "soft_punish_cache": 0}.get(argument)
    return None if least is None or (isinstance(value, int) and value >= least) else f"a whole number from {least} up"
