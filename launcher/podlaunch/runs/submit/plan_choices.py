"""Writes what a plan chose into a job, and takes it out again."""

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
_RENAMED_CHECKPOINTING = (5, 23)  # the version of transformers


def settled(job: Job, wanted: EnvironmentRequest, settings: dict[str, Any]) -> Job:
    if not job.train or not settings:
        return job
    changes: dict[str, Any] = {}
    if "strategy" in (settings := still_open(job, settings)):
        changes["strategy"] = Strategy(**settings["strategy"])
    changes["args"] = job.train.args | _arguments_in(settings)
    if "checkpointing" in settings:
        changes["args"][_checkpointing_name(wanted)] = settings["checkpointing"]
    return job.model_copy(update={"train": job.train.model_copy(update=changes)})


def still_open(job: Job, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the settings on which a job says nothing itself."""
    if not job.train:
        return {}
    named = {"strategy": job.train.strategy or not engines.find(job.engine).takes_strategy}
    named["checkpointing"] = choose_sharding.named_checkpointing(job.train) is not None
    found = {name: value for name, value in settings.items() if name in named and not named[name]}
    for key in _ARGUMENT_SETTINGS:
        if args := {name: value for name, value in settings.get(key, {}).items() if name not in job.train.args}:
            found[key] = args
    return found


def _arguments_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for key in _ARGUMENT_SETTINGS for name, value in settings.get(key, {}).items()}


def unsettled(job: Job, settings: dict[str, Any]) -> Job:
    """As it was written, before `settled`."""
    if not job.train:
        return job
    chosen = (choose_sharding.CHECKPOINTING, "gradient_checkpointing") if "checkpointing" in settings else ()
    args = {name: value for name, value in job.train.args.items() if name not in (*chosen, *_arguments_in(settings))}
    strategy = None if "strategy" in settings else job.train.strategy
    return job.model_copy(update={"train": job.train.model_copy(update={"args": args, "strategy": strategy})})


def version_of(package: str, wanted: EnvironmentRequest) -> str:
    """Returns the version that an environment pins, or "" if it pins none."""
    pins = locks.parse("\n".join([wanted.variants[-1].lock, *wanted.unlocked]))
    return next((pin.version for pin in pins if pin.name == package), "")


def _checkpointing_name(wanted: EnvironmentRequest) -> str:
    """The older name works with every version, but newer ones warn of it."""
    version = version_of("transformers", wanted)
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    return choose_sharding.CHECKPOINTING if numbers >= _RENAMED_CHECKPOINTING else "gradient_checkpointing"
