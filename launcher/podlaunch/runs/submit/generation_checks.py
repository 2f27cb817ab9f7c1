"""The checks of a job whose model generates: its rewards, its teacher, and the room for a completion after a prompt."""

from collections.abc import Mapping
from typing import Any

from podlaunch.deploy import bucket_cache
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.errors import InputError, UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs import models
from podlaunch.runs.submit import data_checks, reward_checks
from podlaunch.sizing.job_inputs import JobInputs
from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import JobFile
from podlaunch_payload.train.data import precheck
from podlaunch_payload.train.objectives import generating
from podlaunch_payload.train.recipe import NamedModel, Recipe


def report_on(job_file: JobFile, environment: EnvironmentRequest, profile: str, report: Report) -> None:
    """Check a job, and report the warnings."""
    for warning in check(job_file, environment, profile, report):
        report(Event("warning", warning))


def check(job_file: JobFile, environment: EnvironmentRequest | None, profile: str, report: Report) -> list[str]:
    """Raise InputError if the job would fail on its hosts, and return warnings. Other kinds of job pass at once.

    `environment` is the hosts', if it is known.
    """
    return reward_checks.check(job_file, environment, profile, report) + check_models(job_file.job, profile, report)


def check_models(job: Job, profile: str, report: Report) -> list[str]:
    """Check the teacher's vocabulary and each model's context length, and return warnings."""
    recipe, warnings = job.train, []
    if not recipe or recipe.objective_entry.rows_have_answers:
        return []
    try:
        with data_checks.reaching_the_hub():
            configs = [_config_of(recipe, model, profile) for model in recipe.models()]
            if recipe.teacher:
                report(Event("phase", "Comparing the teacher's vocabulary with the model's"))
                warnings = _compare_vocabularies(recipe, configs, models.token_of(job), profile)
    except UnreachableError as error:  # the hosts may still reach the Hub, or have the model
        return [f"the vocabulary and the context length were not checked: {error}"]
    longest = max((length for length, _ in JobInputs(recipe, profile).data.lengths or ()), default=0)
    for model, config in zip(recipe.models(), configs, strict=True):
        warnings += generating.check_context(model.location, config, longest, recipe.trainer_args)
    return warnings


def _config_of(recipe: Recipe, model: NamedModel, profile: str) -> Mapping[str, Any]:
    """Return the fields of a model's config that describe its text part."""
    with model.naming_errors():
        config = ModelFiles(recipe.reading(model), profile).config()
    return config.get("text_config") or config


def _compare_vocabularies(
    recipe: Recipe, configs: list[Mapping[str, Any]], token: str | None, profile: str
) -> list[str]:
    """Refuse a teacher in which an id stands for another token. Only a special token may differ, with a warning."""
    own_size, size = (config.get("vocab_size") for config in configs)
    if own_size and size and own_size != size:
        raise InputError(
            f"train.teacher: {recipe.teacher} has a vocabulary of {size:,} tokens, and {recipe.model} has one of "
            f"{own_size:,}. Distillation compares their probabilities for every token. Choose a teacher from "
            "the model's own family, with the same vocab_size in its config.json."
        )
    (own, own_added), (teachers, added) = (_vocabulary(recipe, model, token, profile) for model in recipe.models())
    different = sorted(index for index in own.keys() | teachers.keys() if own.get(index) != teachers.get(index))
    if not different:
        return []
    # Versions of one model often rename their spare tokens, or use more of them.
    ordinary = sorted(((own.keys() - own_added) | (teachers.keys() - added)).intersection(different))
    first = (ordinary or different)[0]
    example = f"id {first} is {_shown(teachers.get(first))} there, and {_shown(own.get(first))} in {recipe.model}"
    if ordinary:
        raise InputError(
            f"train.teacher: {recipe.teacher} has another vocabulary: {example}. Distillation compares their "
            "probabilities id by id. Choose a teacher from the model's own family."
        )
    return [f"{len(different)} of the teacher's special tokens differ from the model's: {example}"]


def _vocabulary(recipe: Recipe, model: NamedModel, token: str | None, profile: str) -> tuple[dict[int, str], set[int]]:
    """Return a model's tokens by their id, and the ids of those that were added to its tokenizer."""
    local = model._replace(location=bucket_cache.of_model(model.location, profile, ignore))
    with model.naming_errors():
        tokenizer = precheck.load_tokenizer(recipe.reading(local), token)
    return {index: text for text, index in tokenizer.get_vocab().items()}, set(tokenizer.added_tokens_decoder)


def _shown(token: str | None) -> str:
    return "not used" if token is None else f"{token!r:.40}"
