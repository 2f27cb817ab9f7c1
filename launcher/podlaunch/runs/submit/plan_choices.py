"""Writes what a plan chose into a job, and takes it out again."""

from typing import Any

from podlaunch.deploy import locks
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.sizing import choose_sharding
from podlaunch.spec.job import Job
from podlaunch_payload.train.recipe import Strategy

# The setting that holds the arguments which follow from a DeepSpeed file's global batch.
BATCH = "batch"
_RENAMED_CHECKPOINTING = (5, 23)  # the version of transformers


def settled(job: Job, wanted: EnvironmentRequest, settings: dict[str, Any]) -> Job:
    if not job.train or not settings:
        return job
    changes: dict[str, Any] = {}
    if "strategy" in (settings := still_open(job, settings)):
        changes["strategy"] = Strategy(**settings["strategy"])
    changes["args"] = job.train.args | settings.get(BATCH, {})
    if "checkpointing" in settings:
        changes["args"][_checkpointing_name(wanted)] = settings["checkpointing"]
    return job.model_copy(update={"train": job.train.model_copy(update=changes)})


def still_open(job: Job, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the settings on which a job says nothing itself."""
    if not job.train:
        return {}
    named = {"strategy": job.train.strategy or job.engine != "deepspeed"}
    named["checkpointing"] = choose_sharding.named_checkpointing(job.train) is not None
    found = {name: value for name, value in settings.items() if name in named and not named[name]}
    batch = {name: value for name, value in settings.get(BATCH, {}).items() if name not in job.train.args}
    return found | ({BATCH: batch} if batch else {})


def unsettled(job: Job, settings: dict[str, Any]) -> Job:
    """As it was written, before `settled`."""
    if not job.train:
        return job
    chosen = (choose_sharding.CHECKPOINTING, "gradient_checkpointing") if "checkpointing" in settings else ()
    args = {name: value for name, value in job.train.args.items() if name not in (*chosen, *settings.get(BATCH, ()))}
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
