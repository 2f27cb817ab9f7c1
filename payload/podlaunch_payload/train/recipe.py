"""The job's `train` section, called a recipe. It imports no heavy library: the launcher loads it with every job."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from podlaunch_payload.train import arguments, fields, objectives
from podlaunch_payload.train.data import datasource, mixture, rows
from podlaunch_payload.train.data.datasource import Data
from podlaunch_payload.train.data.rows import is_local
from podlaunch_payload.train.lora_settings import WITHOUT_SHARDED_WEIGHTS, Lora
from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.train.recipe_checks import validate
from podlaunch_payload.train.recipe_inputs import (
    DATA_INPUT,
    EVAL_INPUT,
    MODEL_INPUT,
    REWARDS_INPUT,
    TEACHER_INPUT,
    TEACHER_REVISION,
    TEMPLATE_ARGUMENT,
    TEMPLATE_INPUT,
    NamedModel,
)
from podlaunch_payload.train.rewards.naming import Reward
from podlaunch_payload.train.strategy import Strategy
from podlaunch_payload.yamlfile import ONE_OR_LIST, Document, KeyPath, StoredSection, setting

__all__ = [
    "DATA_INPUT",
    "EVAL_INPUT",
    "MODEL_INPUT",
    "TEACHER_INPUT",
    "TEACHER_REVISION",
    "TEMPLATE_ARGUMENT",
    "WITHOUT_SHARDED_WEIGHTS",
    "Data",
    "Lora",
    "NamedModel",
    "Recipe",
    "Strategy",
    "is_local",
    "is_text",
    "validate",
]

# Arguments that have no effect without evaluation data.
_NEED_EVALUATION = ("eval_steps", "eval_delay", "eval_packing", "metric_for_best_model")


class Recipe(StoredSection):
    later_keys = ("objective", "rewards", "reward_trial_seconds", "teacher", "special_tokens")

    model: str = setting(
        "The base model: a Hugging Face Hub id, a folder, a bucket URL, or `run:NAME` for an earlier run's model."
    )
    revision: str | None = setting(
        "The model's branch, tag or commit on the Hub. The default is the newest commit.", None
    )
    data: datasource.OneOrMore = setting(
        "The training data: one source, or a list of sources to mix. `FILE` is short for `{path: FILE}`."
    )
    objective: str = setting(
        "What the model is trained to do. It decides the format of the rows, the loss and the fields of `args`. "
        "`sft` is supervised fine-tuning.",
        objectives.DEFAULT,
    )
    rewards: Annotated[list[Reward], ONE_OR_LIST] = setting(
        "The reward functions, for `objective: grpo`. Each is `FILE:FUNCTION`, or a name from `trl.rewards`. "
        "`{NAME: {KEY: VALUE}}` also passes arguments.",
        [],
    )
    reward_trial_seconds: Annotated[float, Field(ge=0, le=86_400)] = setting(
        "How long each reward function may take when it is tried on this machine before a run. 0 skips the trial.", 30
    )
    teacher: str | None = setting(
        "The model to learn from, for `objective: distill`. It is given in the same ways as `model`.",
        None,
    )
    method: Literal["full", "lora", "qlora", "scratch"] = setting(
        "What is trained: all weights, a LoRA adapter, a LoRA adapter on a 4-bit model, or a new model from random "
        "weights.",
        "full",
    )
    config: dict[str, Any] = setting("Values to change in the model's `config.json`. Only for `method: scratch`.", {})
    lora: Lora | None = setting("The adapter's settings, for the methods `lora` and `qlora`.", None)
    special_tokens: list[str] = setting(
        "Texts that each become one token, such as `<|tool|>`. Those that the model lacks are added to it, and the "
        "embeddings of all are trained.",
        [],
    )
    strategy: Strategy | None = setting(
        "How DeepSpeed shards and offloads the model. Only for `engine: deepspeed`. The default is the fastest "
        "strategy that fits.",
        None,
    )
    args: dict[str, Any] = setting(
        "Trainer arguments: the fields of the objective's config in trl, such as `SFTConfig`, with trl's defaults.", {}
    )
    ask: list[str] = setting("Questions to ask the finished model. The answers are saved in `answers.jsonl`.", [])

    @pydantic.field_validator("data")
    @classmethod
    def _check_has_source(cls, data: Data | list[Data]) -> Data | list[Data]:
        if not data:
            raise ValueError("the list is empty. Add a source")
        return data

    @pydantic.field_validator("objective")
    @classmethod
    def _check_objective(cls, name: str) -> str:
        if name not in objectives.OBJECTIVES:
            raise ValueError(f"{name!r:.80} is not an objective. Choose from: {', '.join(objectives.OBJECTIVES)}")
        return name

    @pydantic.field_validator("teacher", mode="before")
    @classmethod
    def _null_is_unset(cls, value: Any) -> Any:
        return None if value in ("", "null", "~") else value  # the key is kept as typed

    @pydantic.field_validator("special_tokens")
    @classmethod
    def _check_tokens(cls, tokens: list[str]) -> list[str]:
        for index, token in enumerate(tokens):
            if not token.strip():
                raise ValueError(f"token {index + 1} is empty. Remove it")
            if token in tokens[:index]:
                raise ValueError(f"{token!r:.80} is listed twice. Remove one")
        return tokens

    @property
    def objective_entry(self) -> Objective:
        return objectives.OBJECTIVES[self.objective]

    @property
    def mixture(self) -> list[Data]:
        """The sources of `data`. A single source is a list of one."""
        return self.data if isinstance(self.data, list) else [self.data]

    @property
    def mixture_keys(self) -> list[KeyPath]:
        """The keys under which the job has each source of `mixture`."""
        if isinstance(self.data, list):
            return [("train", "data", index) for index in range(len(self.data))]
        return [("train", "data")]

    @property
    def has_evaluation(self) -> bool:
        return any(data.eval is not None for data in self.mixture)

    def with_mixture(self, sources: list[Data]) -> "Recipe":
        """Return the recipe with each source replaced by the one at its place in `sources`."""
        return self.model_copy(update={"data": sources if isinstance(self.data, list) else sources[0]})

    def rows_drawn(self, sizes: Sequence[int]) -> list[int]:
        """Return how many rows an epoch draws from each source, given the sources' numbers of training rows."""
        return mixture.rows_drawn(sizes, [data.weight for data in self.mixture])

    @property
    def is_adapter(self) -> bool:
        return self.method in ("lora", "qlora")

    @property
    def trains_token_rows(self) -> bool:
        """Whether an adapter trains the rows of `special_tokens`, in an embedding that is otherwise frozen."""
        return bool(self.special_tokens) and self.is_adapter and not (self.lora and self.lora.saves_embeddings)

    @property
    def can_shard_weights(self) -> bool:
        """Whether the model can be divided among devices. It cannot in 4 bits, or if single rows are trained."""
        return self.method != "qlora" and not self.trains_token_rows

    @property
    def loads_second_model(self) -> bool:
        """Whether a rank also loads a frozen model: a teacher, or a copy that is the reference."""
        return len(self.models()) > 1 or self.objective_entry.cost(self.trainer_args, self.is_adapter).model_copies > 1

    @property
    def trusts_code(self) -> bool:
        return bool(self.args.get("trust_remote_code"))

    @property
    def trainer_args(self) -> dict[str, Any]:
        """`args`, with the objective's own defaults."""
        return self.objective_entry.default_args(self.args, self.method) | self.args

    @property
    def length_limit(self) -> int | None:
        """How many of a sequence's first tokens the trainer keeps. None if it keeps the sequence's end."""
        return self.objective_entry.length_limit(self.trainer_args)

    @property
    def token_args(self) -> dict[str, Any]:
        """The `args` that change a row's tokens. Only the tokenizer and the rows can show that they are wrong."""
        names = self.objective_entry.token_arguments
        return {name: self.args[name] for name in names if self.args.get(name) is not None}

    @property
    def changes_tokens(self) -> bool:
        return bool(self.token_args or self.special_tokens)

    def models(self) -> list[NamedModel]:
        """Return the models that hosts load: the base model, and then the teacher if there is one."""
        base = NamedModel(MODEL_INPUT, self.model, self.revision, self.method != "scratch")
        if not self.teacher:
            return [base]
        return [base, NamedModel(TEACHER_INPUT, self.teacher, self.args.get(TEACHER_REVISION), True)]

    def reading(self, model: NamedModel) -> "Recipe":
        """Return a recipe for code that reads a base model's files. It has `model` there, and changes no token."""
        unchanged = {"args": {"trust_remote_code": self.trusts_code}, "special_tokens": []}
        return self.model_copy(update={"model": model.location, "revision": model.revision, **unchanged})

    def reward_files(self) -> dict[str, str]:
        """Return the files of the reward functions, by the name of their input."""
        return {f"{REWARDS_INPUT}.{index}": reward.file for index, reward in enumerate(self.rewards) if reward.file}

    def locations(self) -> dict[str, str]:
        """Return every path, URL or Hub name that the recipe reads, by the name of its input."""
        dumped: Any = self.model_dump()
        found = {name: functools.reduce(operator.getitem, keys, dumped) for name, keys in self._inputs()}
        return {name: location for name, location in found.items() if isinstance(location, str)}

    def with_locations(self, moved: Mapping[str, str]) -> "Recipe":
        """Return the recipe with other locations for some of its inputs, such as their copies on a host."""
        dumped: Any = self.model_dump()
        for name, (*parents, key) in self._inputs():
            if name in moved:
                functools.reduce(operator.getitem, parents, dumped)[key] = moved[name]
        return Recipe.model_validate(dumped | {"lora": self.lora})  # a dump forgets which settings the job gave

    def _inputs(self) -> Iterator[tuple[str, KeyPath]]:
        """Yield the name of each input, and the keys under which the recipe gives its location."""
        yield MODEL_INPUT, ("model",)
        if isinstance(self.data, list):
            for index in range(len(self.data)):
                yield f"{DATA_INPUT}.{index}", ("data", index, "path")
                yield f"{DATA_INPUT}.{index}.eval", ("data", index, "eval")
        else:
            yield DATA_INPUT, ("data", "path")
            yield EVAL_INPUT, ("data", "eval")
        if TEMPLATE_ARGUMENT in self.args:
            yield TEMPLATE_INPUT, ("args", TEMPLATE_ARGUMENT)
        if self.teacher:
            yield TEACHER_INPUT, ("teacher",)
        for index in range(len(self.rewards)):
            yield f"{REWARDS_INPUT}.{index}", ("rewards", index, "file")

    def training_sources(self) -> list[rows.Source]:
        """Return the rows of each source of `mixture`, including those that are held out."""
        return [data.training(self.objective_entry) for data in self.mixture]

    def evaluation_sources(self) -> list[rows.Source]:
        """Return the files and splits that are named as `eval`. One that several sources name is returned once."""
        named = [source for data in self.mixture if (source := data.evaluation(self.objective_entry))]
        return [source for index, source in enumerate(named) if source not in named[:index]]

    def sources(self) -> list[rows.Source]:
        return self.training_sources() + self.evaluation_sources()

    def check_engine(self, engine: str, document: Document) -> None:
        """Raise InputError if the objective does not run under this engine."""
        supported = self.objective_entry.engines
        if supported is not None and engine not in supported:
            problem = f"`objective: {self.objective}` does not run under {engine}."
            advice = f"Use {' or '.join(sorted(supported))}. {self.objective_entry.engine_limit}"
            raise document.error(("engine",), f"{problem} {advice}".rstrip())

    def warnings(self, trainer: fields.Trainer = "torch") -> list[str]:
        """Return a warning for each of `args` that has no effect with this trainer.

        An argument that has no effect with the default trainer has none with any other, or is refused there.
        """
        reasons = arguments.without_effect(self.objective_entry, self.trainer_args, trainer)
        if not self.has_evaluation:
            reasons |= {name: "there is no train.data.eval" for name in _NEED_EVALUATION if self.args.get(name)}
        field = self.args.get("dataset_text_field")
        if field and all(data.columns.get("text") != field for data in self.mixture):
            reasons["dataset_text_field"] = (
                f"rows are read by their own fields. If '{field}' is plain text to train on, set train.data.columns to "
                f"{{text: {field}}}"
            )
        found = [f"train.args.{name} has no effect: {why}" for name, why in reasons.items() if name in self.args]
        return (
            found
            + self.objective_entry.warnings(self)
            + mixture.weight_warnings([data.weight for data in self.mixture])
        )


def is_text(keys: KeyPath) -> bool:
    """Return whether a key's value is kept as typed, and not converted to a number or a boolean."""
    return keys[:2] in (
        ("train", "model"),
        ("train", "revision"),
        ("train", "teacher"),
        ("train", "ask"),
        ("train", "special_tokens"),
    ) or datasource.is_text(keys)
