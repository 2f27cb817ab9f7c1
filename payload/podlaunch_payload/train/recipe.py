"""The job's `train` section, called a recipe. It imports no heavy library: the launcher loads it with every job."""

import contextlib
import dataclasses
import functools
import json
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic
from pydantic import Field, PositiveInt

from podlaunch_payload import text
from podlaunch_payload.errors import InputError
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train import arguments, fields, objectives, strategy
from podlaunch_payload.train.data import datasource, mixture, rows, templates
from podlaunch_payload.train.data.datasource import Data
from podlaunch_payload.train.data.rows import is_local
from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.train.rewards.naming import Reward
from podlaunch_payload.train.strategy import Strategy
from podlaunch_payload.yamlfile import Document, KeyPath, Section, setting

__all__ = ["MODEL_INPUT", "TEMPLATE_ARGUMENT", "Data", "Lora", "Recipe", "Strategy", "is_local", "is_text", "validate"]

TEMPLATE_ARGUMENT = "chat_template_path"
# The names under which a recipe's files are put on the hosts. Stored runs hold them, so they cannot change.
MODEL_INPUT, DATA_INPUT, EVAL_INPUT = "train.model", "train.data", "train.eval"
TEMPLATE_INPUT = "train.args.chat_template_path"
TEACHER_INPUT, REWARDS_INPUT = "train.teacher", "train.rewards"
TEACHER_REVISION = "teacher_model_revision"
# Arguments that have no effect without evaluation data.
_NEED_EVALUATION = ("eval_steps", "eval_delay", "eval_packing", "metric_for_best_model")


# What the common architectures call their embedding and their head.
_EMBEDDING_NAMES = frozenset(("embed_tokens", "wte", "embed_in", "word_embeddings"))
_HEAD_NAMES = frozenset(("lm_head", "embed_out"))
WITHOUT_SHARDED_WEIGHTS = (
    "To train the whole embedding and head, which can be sharded, set train.lora.modules_to_save: "
    "[embed_tokens, lm_head]."
)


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


class _StoredSection(Section):
    """A section that is stored with a run.

    The keys that the first release lacks are left out while they have their default, so that it can still read the run.
    """

    later_keys: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_serializer(mode="wrap")
    def _omit_later_keys(self, serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        defaults = {name: type(self).model_fields[name].default for name in self.later_keys}
        unused = {name for name, default in defaults.items() if getattr(self, name) == default}
        return {name: value for name, value in serialize(self).items() if name not in unused}


class Lora(_StoredSection):
    later_keys = ("modules_to_save", "use_dora", "use_rslora")

    r: PositiveInt = setting("The rank of the adapter's matrices.", 8)
    alpha: Annotated[float, Field(gt=0)] = setting(
        "The scaling factor. The adapter's update is multiplied by `alpha / r`.", 16
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = setting(
        "The dropout probability on the adapter's input. The Keras trainer applies no dropout.", 0.05
    )
    target_modules: str | list[str] = setting(
        "The layers to adapt: a list of their names, or a regular expression.", "all-linear"
    )
    modules_to_save: list[str] = setting(
        "Modules that are trained whole beside the adapter, and saved with it, such as `embed_tokens` or `lm_head`.", []
    )
    use_dora: bool = setting("Whether to train DoRA, which also learns the length of each row of a weight.", False)
    use_rslora: bool = setting("Whether to scale the update by `alpha / sqrt(r)`, which suits high ranks.", False)

    @pydantic.field_validator("modules_to_save", mode="before")
    @classmethod
    def _expand_single_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def saves_any(self, names: frozenset[str]) -> bool:
        return any(module.rpartition(".")[2] in names for module in self.modules_to_save)

    @property
    def saves_embeddings(self) -> bool:
        """Whether the embedding or the head is among `modules_to_save`."""
        return self.saves_any(_EMBEDDING_NAMES | _HEAD_NAMES)


class Recipe(_StoredSection):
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
    rewards: list[Reward] = setting(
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

    @pydantic.field_validator("rewards", mode="before")
    @classmethod
    def _expand_single_reward(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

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
        return Recipe.model_validate(dumped)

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


def validate(
    recipe: Recipe,
    document: Document,
    check_arguments: bool = True,
    check_rows: bool = True,
    check_keys: bool = True,
    cache: Path | None = None,
) -> Recipe:
    """Check what the schema cannot, and return the recipe with absolute local paths and typed arguments.

    `check_arguments` checks `args` against the pinned trl. `datasource.validate` describes the other options.
    """
    if recipe.config and recipe.method != "scratch":
        raise document.error(("train", "config"), "describes a new model. Add `method: scratch`, or remove this.")
    if recipe.lora and not recipe.is_adapter:
        raise document.error(("train", "lora"), "has no effect without `method: lora`. Add that, or remove this.")
    objective = recipe.objective_entry
    _refuse_keys_of_other_objectives(recipe, document)
    args = arguments.check(recipe.args, objective, document, check_arguments)
    if args.get(TEMPLATE_ARGUMENT) is not None:
        args[TEMPLATE_ARGUMENT] = _locate_template(str(args[TEMPLATE_ARGUMENT]), document)
    sources = [
        (_with_text_field(data, keys, objective, args.get("dataset_text_field"), document), keys)
        for data, keys in zip(recipe.mixture, recipe.mixture_keys, strict=True)
    ]
    if args.get("eval_strategy", "no") != "no" and not recipe.has_evaluation:
        raise document.error(("train", "args", "eval_strategy"), "there is no data for it. Set train.data.eval.")
    if args.get("eval_on_start") and not recipe.has_evaluation:
        raise document.error(("train", "args", "eval_on_start"), "there is no data for it. Set train.data.eval.")
    models = {"model": _locate_model(recipe.model, "model", recipe.revision, ("revision",), document)}
    if recipe.teacher:
        revision_keys = ("args", TEACHER_REVISION)
        models["teacher"] = _locate_model(
            recipe.teacher, "teacher", args.get(TEACHER_REVISION), revision_keys, document
        )
    chosen = strategy.validate(recipe.strategy, document) if recipe.strategy else None
    if recipe.method == "qlora" and chosen and strategy.stage_of(chosen.config()) == 3:
        raise document.error(
            ("train", "strategy"), "ZeRO-3 cannot shard 4-bit weights. Use stage 2, or `method: lora`."
        )
    _check_special_tokens(recipe, chosen, document)
    located = [
        datasource.validate(data, keys, objective, document, check_rows, check_keys, cache) for data, keys in sources
    ]
    checked = recipe.with_mixture(located).model_copy(update={**models, "args": args, "strategy": chosen})
    checked = objective.validate(checked, document)
    if chosen and strategy.offload_of(chosen.config(), "offload_param") == "nvme" and checked.loads_second_model:
        problem = (
            "DeepSpeed empties its folder on NVMe for each model that it loads, and this job also has a frozen one."
        )
        raise document.error(("train", "strategy"), f"{problem} Offload the parameters to the CPU instead.")
    return checked


def _refuse_keys_of_other_objectives(recipe: Recipe, document: Document) -> None:
    for other in objectives.OBJECTIVES.values():
        for key in other.own_keys:
            if key not in recipe.objective_entry.own_keys and getattr(recipe, key) != Recipe.model_fields[key].default:
                raise document.error(("train", key), f"goes with `objective: {other.name}`. Set that, or remove this.")


def _locate_model(location: str, key: str, revision: str | None, revision_keys: KeyPath, document: Document) -> str:
    """Return a model's checked URL, absolute path, Hub id or `run:NAME`. The keys are those below `train`."""
    if is_run(location):
        if revision:
            problem = "goes with a model on the Hub, and this is an earlier run's. Remove it."
            raise document.error(("train", *revision_keys), problem)
        return location
    model = datasource.locate(location, ("train", key), document)
    if is_local(model):
        _check_model_folder(Path(model), ("train", key), document)
    if (is_local(model) or is_url(model)) and revision:
        problem = "goes with a model on the Hub, and this is a folder. Remove it."
        raise document.error(("train", *revision_keys), problem)
    return model


def _check_special_tokens(recipe: Recipe, chosen: Strategy | None, document: Document) -> None:
    """Refuse an adapter that could not train the embeddings of the job's special tokens."""
    if recipe.trains_token_rows and chosen and strategy.stage_of(chosen.config()) == 3:
        problem = "ZeRO-3 cannot train single rows of the embedding, as train.special_tokens needs with an adapter."
        raise document.error(("train", "strategy"), f"{problem} Use stage 2. {WITHOUT_SHARDED_WEIGHTS}")
    lora = recipe.lora or Lora()
    if recipe.special_tokens and lora.saves_any(_EMBEDDING_NAMES) != lora.saves_any(_HEAD_NAMES):
        problem = (
            "train.special_tokens have to be trained in both the embedding and the head, and this lists only one. List "
            "both, as in [embed_tokens, lm_head], or neither, which trains only the tokens' rows."
        )
        raise document.error(("train", "lora", "modules_to_save"), problem)


def _locate_template(location: str, document: Document) -> str:
    """Return the absolute path of the job's chat template, after checking that it compiles."""
    keys = ("train", "args", TEMPLATE_ARGUMENT)
    path = Path(os.path.abspath(document.path.parent / os.path.expanduser(location)))
    if is_url(location) or path.is_dir() or path.suffix.lower() not in (".jinja", ".j2"):
        # trl also takes another model here, and then copies its tokens and resizes the embeddings. podlaunch does not.
        problem = (
            f"'{location}' is not a .jinja or .j2 file on this machine. To use another model's template, name a copy "
            "of its chat_template.jinja. List any tokens that it needs under train.special_tokens."
        )
        raise document.error(keys, problem)
    try:
        templates.check_syntax(text.read_small(path), str(path))
    except InputError as error:
        raise document.error(keys, str(error)) from None
    return str(path)


def _with_text_field(data: Data, keys: KeyPath, objective: Objective, field: str | None, document: Document) -> Data:
    """Return `data` with `dataset_text_field` mapped as the column that holds plain text."""
    if field is None or data.columns.get("text") == field:
        return data
    mapped = data.model_copy(update={"columns": {"text": field}})
    if field in ("text", "messages", "conversations"):
        # Many jobs set one of these although their rows are chats, and trl then ignores the setting. So the field is
        # mapped only if the first row really has text in it.
        return mapped if not data.columns and _has_local_rows(mapped, keys, objective, document) else data
    if data.columns:
        problem = "cannot go with train.data.columns, which names other fields. Keep one of the two."
        raise document.error(("train", "args", "dataset_text_field"), problem)
    return mapped


def _has_local_rows(data: Data, keys: KeyPath, objective: Objective, document: Document) -> bool:
    source = datasource.validate(data, keys, objective, document, check_rows=False).training(objective)
    try:
        return is_local(source.location) and bool(rows.count(dataclasses.replace(source, limit=1)))
    except InputError:
        return False


def _check_model_folder(folder: Path, keys: KeyPath, document: Document) -> None:
    try:
        json.loads(text.read_small(folder / "config.json"))
    except json.JSONDecodeError as error:
        problem = f"{folder}/config.json:{error.lineno} is not valid JSON: {error.msg}. Fix that line."
        raise document.error(keys, problem) from None
    except (InputError, ValueError):
        problem = f"{folder} has no readable config.json. Name a folder written by save_pretrained."
        raise document.error(keys, problem) from None
