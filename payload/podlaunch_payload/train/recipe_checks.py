"""The checks of a recipe that its schema cannot make. `recipe` exports `validate`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from podlaunch_payload import text
from podlaunch_payload.errors import InputError
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train import arguments, objectives, strategy
from podlaunch_payload.train.data import datasource, rows, templates
from podlaunch_payload.train.data.datasource import Data
from podlaunch_payload.train.data.rows import is_local
from podlaunch_payload.train.lora_settings import WITHOUT_SHARDED_WEIGHTS
from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.train.recipe_inputs import TEACHER_REVISION, TEMPLATE_ARGUMENT
from podlaunch_payload.train.strategy import Strategy
from podlaunch_payload.yamlfile import Document, KeyPath

if TYPE_CHECKING:
    from podlaunch_payload.train.recipe import Recipe


def validate(
    recipe: "Recipe",
    document: Document,
    check_arguments: bool = True,
    check_rows: bool = True,
    check_keys: bool = True,
    cache: Path | None = None,
) -> "Recipe":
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


def _refuse_keys_of_other_objectives(recipe: "Recipe", document: Document) -> None:
    known = type(recipe).model_fields
    for other in objectives.OBJECTIVES.values():
        for key in other.own_keys:
            if key not in recipe.objective_entry.own_keys and getattr(recipe, key) != known[key].default:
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


def _check_special_tokens(recipe: "Recipe", chosen: Strategy | None, document: Document) -> None:
    """Refuse an adapter that could not train the embeddings of the job's special tokens."""
    if recipe.trains_token_rows and chosen and strategy.stage_of(chosen.config()) == 3:
        problem = "ZeRO-3 cannot train single rows of the embedding, as train.special_tokens needs with an adapter."
        raise document.error(("train", "strategy"), f"{problem} Use stage 2. {WITHOUT_SHARDED_WEIGHTS}")
    if recipe.special_tokens and recipe.lora:
        recipe.lora.check_for_special_tokens(document)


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
