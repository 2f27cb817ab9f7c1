"""Writes the settings that sizing chose into a job, and takes them out again.

The settings are stored as `Definition.chosen`, under the keys `strategy`, `checkpointing` and `batch`.
"""

from typing import Any

from podlaunch import engines
from podlaunch.deploy import locks
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.sizing import choose_sharding
from podlaunch.spec.job import Job
from podlaunch_payload.train.recipe import Strategy

# The setting that holds the arguments which follow from a DeepSpeed file's global batch.
BATCH = "batch"
# The settings whose values are entries of `train.args`.
_ARGUMENT_SETTINGS = (BATCH, choose_sharding.SHARDING)
_CHECKPOINTING_RENAMED_IN = (5, 23)  # the version of transformers


def with_choices(job: Job, environment: EnvironmentRequest, settings: dict[str, Any]) -> Job:
    """Return the job with the chosen settings, except those that the job sets itself."""
    if not job.train or not settings:
        return job
    settings = open_choices(job, settings)
    changes: dict[str, Any] = {}
    if "strategy" in settings:
        changes["strategy"] = Strategy(**settings["strategy"])
    changes["args"] = job.train.args | _arguments_in(settings)
    if "checkpointing" in settings:
        changes["args"][_checkpointing_name(environment)] = settings["checkpointing"]
    return job.model_copy(update={"train": job.train.model_copy(update=changes)})


def open_choices(job: Job, settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of the settings that the job does not set itself."""
    if not job.train:
        return {}
    is_fixed = {"strategy": job.train.strategy or not engines.find(job.engine).takes_strategy}
    is_fixed["checkpointing"] = choose_sharding.named_checkpointing(job.train) is not None
    choices = {name: value for name, value in settings.items() if name in is_fixed and not is_fixed[name]}
    for key in _ARGUMENT_SETTINGS:
        if args := {name: value for name, value in settings.get(key, {}).items() if name not in job.train.args}:
            choices[key] = args
    return choices


def _arguments_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for key in _ARGUMENT_SETTINGS for name, value in settings.get(key, {}).items()}


def without_choices(job: Job, settings: dict[str, Any]) -> Job:
    """Return the job as it was written, before `with_choices`."""
    if not job.train:
        return job
    chosen = (choose_sharding.CHECKPOINTING, "gradient_checkpointing") if "checkpointing" in settings else ()
    args = {name: value for name, value in job.train.args.items() if name not in (*chosen, *_arguments_in(settings))}
    strategy = None if "strategy" in settings else job.train.strategy
    return job.model_copy(update={"train": job.train.model_copy(update={"args": args, "strategy": strategy})})


def version_of(package: str, environment: EnvironmentRequest) -> str:
    """Return the version of a package that an environment pins, or "" if it pins none."""
    pins = locks.parse("\n".join([environment.variants[-1].lock, *environment.unlocked]))
    return next((pin.version for pin in pins if pin.name == package), "")


def _checkpointing_name(environment: EnvironmentRequest) -> str:
    """Return the argument for activation checkpointing. The older name always works, but newer versions warn of it."""
    version = version_of("transformers", environment)
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    return choose_sharding.CHECKPOINTING if numbers >= _CHECKPOINTING_RENAMED_IN else "gradient_checkpointing"
