"""Checks a job's DeepSpeed configuration before any host bills, and fits the job's arguments to it."""

import contextlib
from pathlib import Path
from typing import Any

from podlaunch import engines
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.errors import InputError
from podlaunch.runs.submit import plan_choices
from podlaunch.spec.job import Job
from podlaunch_payload.train import strategy
from podlaunch_payload.train.dsconfig import checking, matching, reading
from podlaunch_payload.train.dsconfig.table import table


def check(job: Job, environment: EnvironmentRequest) -> list[str]:
    """Raise InputError for what would fail on the hosts or change the training. Return warnings about the rest."""
    if not job.train or not job.train.strategy:
        return []
    own, args = job.train.strategy.own_config(), job.train.args
    findings = list(checking.strategy_findings(job.train.strategy.config(), args))
    if own is not None:
        args = args | matching.fixed_arguments(own, args)
        findings = [*checking.findings_under_trainer(own, args), *findings]
    # Another version of DeepSpeed may take what the pinned one rejects.
    fatal = ("dropped", "rejected") if _has_pinned_deepspeed(environment) else ("dropped",)
    place = "train.strategy" if own is None else "train.strategy.deepspeed"
    if errors := [finding.text for finding in findings if finding.kind in fatal]:
        raise InputError(f"{place}: " + "\n  ".join(errors))
    return [f"{place}: {finding.text}" for finding in findings]


def script_warnings(job: Job, environment: EnvironmentRequest, folder: Path) -> list[str]:
    """Return what is wrong with the DeepSpeed files among a script's arguments, and with the arguments themselves.

    None of it is an error, since the script may change the configuration before DeepSpeed sees it.
    """
    warnings = engines.find(job.engine).script_warnings(job, folder)
    for name in (argument.rpartition("=")[2] for argument in job.args if argument.endswith(".json")):
        with contextlib.suppress(InputError):
            config = reading.read(name, folder)
            if "zero_optimization" in config and _has_pinned_deepspeed(environment):
                warnings += [f"{name}: {finding.text}" for finding in checking.findings(config)]
    return warnings


def _has_pinned_deepspeed(environment: EnvironmentRequest) -> bool:
    return plan_choices.version_of("deepspeed", environment) == table()["version"]


def own_config(job: Job) -> dict[str, Any]:
    """Return the job's own DeepSpeed configuration, which is empty if it has none."""
    if not job.train or not job.train.strategy:
        return {}
    return job.train.strategy.own_config() or {}


def with_values_moved(job: Job) -> Job:
    """Return the job with the values that its DeepSpeed file shares with Trainer moved into `train.args`."""
    if not job.train or not (own := own_config(job)):
        return job
    config, args = matching.move_to_arguments(own, job.train.args)
    changes = {"strategy": strategy.Strategy(deepspeed=config), "args": args}
    return job.model_copy(update={"train": job.train.model_copy(update=changes)})


def batch_settings(job: Job, ranks: int) -> dict[str, Any]:
    """Return the settings, for `plan_choices`, that give the DeepSpeed file's global batch on this many ranks."""
    derived = matching.batch_arguments(own_config(job), job.train.args, ranks) if job.train else {}
    return {plan_choices.BATCH: derived} if derived else {}
