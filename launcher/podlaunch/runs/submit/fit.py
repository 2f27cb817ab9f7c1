"""Sizes a job for a stack. `launch plan` and `launch run` both go through here, and so make the same choice."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from podlaunch import engines
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.engines import hosts_used, ranks_on
from podlaunch.errors import InputError, LaunchError, RefusedError, StoreError
from podlaunch.progress import Event, Report
from podlaunch.provision import pulumi_source, stacks
from podlaunch.runs.submit import deepspeed_files, defaults
from podlaunch.runs.submit.plan_choices import settled
from podlaunch.sizing import choose_sharding, history, host_specs, needs, plan, speed, suggestions
from podlaunch.sizing.history import Estimate
from podlaunch.sizing.job_inputs import JobInputs, UntrainableError
from podlaunch.sizing.model_shape import UncountableError
from podlaunch.sizing.plan import Plan
from podlaunch.sizing.suggestions import Change
from podlaunch.sizing.workload import Workload
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import JobFile
from podlaunch.spec.stackconfig import AnyConfig, CloudConfig
from podlaunch_payload.train.dsconfig import matching


@dataclass(frozen=True)
class Sized:
    """`job` has the `settings` that were chosen for it."""

    job: Job
    plan: Plan
    settings: dict[str, Any] = field(default_factory=dict)
    estimate: Estimate | None = None


def size(
    job: Job,
    wanted: EnvironmentRequest,
    cluster: Cluster,
    inputs: JobInputs | None,
    with_changes: bool = True,
    first_ranks: int = 0,
) -> Sized:
    """Fits a job, which has its engine, to its DeepSpeed file and to the stack, and plans it.

    A run that has a checkpoint gives its `first_ranks`, for which its batch was set. Its DeepSpeed file has already
    trained, and is not checked again. This raises where the model's config cannot be had.
    """
    warnings = [] if first_ranks else deepspeed_files.check(job, wanted)
    if job.train and not first_ranks:
        warnings = [*warnings, *job.train.warnings(engines.find(job.engine).trainer.name)]
    fixed = matching.fixed_arguments(deepspeed_files.own_config(job), job.train.args) if job.train else {}
    job = deepspeed_files.with_values_moved(job)
    batch = deepspeed_files.batch_settings(job, first_ranks or ranks_on(cluster, job.engine))
    sized = _size(settled(job, wanted, batch), wanted, cluster, inputs, with_changes, fixed)
    if not first_ranks:
        matching.check_steps(deepspeed_files.own_config(job), sized.plan.steps)
    made = dataclasses.replace(sized.plan, warnings=[*warnings, *sized.plan.warnings])
    return dataclasses.replace(sized, plan=made, settings=sized.settings | batch)


def _size(
    job: Job,
    wanted: EnvironmentRequest,
    cluster: Cluster,
    inputs: JobInputs | None,
    with_changes: bool,
    fixed: dict[str, Any],
) -> Sized:
    config, engine = _config_of(cluster), engines.find(job.engine)
    used = hosts_used(cluster, job, wanted.variables)
    device_kind = engine.device_kind(cluster, wanted.variables | job.env)
    hardware = host_specs.of_stack(used, config, device_kind, engine.ranks(used))
    bare = dataclasses.replace(_bare_plan(cluster), engine=engine.name)
    if not job.train or not inputs:
        return Sized(job, dataclasses.replace(bare, reasons=["a script's memory is known only once it runs"]))
    model, bare = inputs.model, dataclasses.replace(bare, model=job.train.model)
    if isinstance(model, UncountableError):
        return Sized(job, dataclasses.replace(bare, parameters=inputs.stored_parameters, reasons=[str(model)]))
    engine.check_model_type(model.model_type)
    work = Workload(job.train, engine, model, inputs.data, hardware, fixed)
    options = choose_sharding.ranked(work)
    chosen = choose_sharding.choose(options)
    made = dataclasses.replace(
        plan.with_workload(bare, work, options, chosen),
        parameters=model.parameters,
        text_parameters=model.text_parameters,
        active_parameters=model.active_parameters,
        notes=[*filter(None, (inputs.files.note, inputs.data.note)), *bare.notes],
    )
    if with_changes and (change := plan.change_for(work, made)):
        made = dataclasses.replace(made, changes=[change])
    sharding = chosen.sharding
    settings = {} if made.fits is None else choose_sharding.settings_for(job.train, sharding)
    seconds = list(speed.step_seconds(work, sharding))
    peak, saved = chosen.needs.device.needed, (made.checkpoint_bytes or 0) * (made.saves != 0)
    estimate = Estimate(history.setting_of(work, sharding), peak, seconds, saved)
    return Sized(settled(job, wanted, settings), made, settings, estimate)


def for_a_run(job: Job, wanted: EnvironmentRequest, cluster: Cluster, first_ranks: int = 0) -> Sized:
    """A job that cannot be sized runs as it is written. Other checks say what is wrong with its model."""
    if not job.train:
        return as_written(job, cluster)
    inputs = JobInputs(job.train, cluster.profile)
    try:
        _ = inputs.model
    except UntrainableError:
        raise
    except (InputError, LaunchError, StoreError) as error:
        sized = size(job, wanted, cluster, None, first_ranks=first_ranks)
        return dataclasses.replace(sized, plan=dataclasses.replace(sized.plan, reasons=[str(error).partition(". ")[0]]))
    return size(job, wanted, cluster, inputs, first_ranks=first_ranks)


def as_written(job: Job, cluster: Cluster) -> Sized:
    return Sized(job, Plan(cluster.stack, "", None))


def admit(made: Plan, force: bool, report: Report) -> None:
    """Refuses a job that does not fit, and otherwise says how it will run."""
    for warning in made.warnings:
        report(Event("warning", warning))
    if made.fits is False and force:
        report(Event("warning", f"by its plan the job does not fit: {'; '.join(made.reasons)}"))
    elif made.fits is None and made.reasons:
        report(Event("warning", f"the job is not sized, and runs as it is written: {made.reasons[0]}"))
    elif made.fits is False:
        advice = "".join(f"\nIt would fit if you {each.description}: {each.flags}" for each in made.changes)
        raise RefusedError(
            f"the job does not fit stack {made.stack}: {'; '.join(made.reasons)}.{advice}\n"
            "`launch plan` compares the stacks, and --force runs it all the same."
        )
    if made.tight:
        report(Event("warning", f"by its plan the job only just fits: {plan.tightness(made)}"))
    if made.memory and made.strategy.chosen and made.fits is not None:
        device = made.memory.device
        used = f"{needs.gib(device.needed)} of {needs.gib(device.available)} GiB on each device"
        report(Event("phase", f"Strategy: {made.strategy.description}; about {used}"))


def cost_text(made: Plan) -> str:
    if not made.hours or not made.cost:
        return ""
    (least, most), (cheapest, dearest) = made.hours, made.cost
    return f"It should take {least:.1f} to {most:.1f} hours, for ${cheapest:,.2f} to ${dearest:,.2f}"


def on_stack(job_file: JobFile, stack: str, inputs: JobInputs | None, with_changes: bool = True) -> Plan:
    """What keeps a job from a stack altogether is a reason in its plan, and no error."""
    cluster, job = stacks.describe(stack, cached=True), job_file.job
    try:
        suited, wanted = defaults.choose_environment(job_file, cluster)
        hosts_used(cluster, suited, wanted.variables)
    except InputError as error:
        return _unsuited(job_file, cluster, inputs, str(error), with_changes)
    try:
        made = size(suited, wanted, cluster, inputs if job.train else None, with_changes).plan
    except matching.RanksError as error:
        made = dataclasses.replace(_bare_plan(cluster), fits=False, reasons=[str(error).rstrip(".")])
    return dataclasses.replace(made, stack=stack)


def _unsuited(job_file: JobFile, cluster: Cluster, inputs: JobInputs | None, refusal: str, with_changes: bool) -> Plan:
    """Plans a job that cannot run on a stack as it is written, and tries the stack's own engine as a change."""
    job, reason = job_file.job, refusal.partition(": ")[2].partition(". ")[0].rstrip(".")
    train, overrides = job.train, []
    what = ["use the stack's own engine"] if job.engine or job.environment or (train and train.strategy) else []
    if train and train.strategy:
        fixed = matching.fixed_arguments(deepspeed_files.own_config(job), train.args)
        train = train.model_copy(update={"args": train.args | fixed})
        lost, fields = suggestions.without_strategy(train, fixed)
        train, overrides, what = (
            train.model_copy(update={"strategy": None}),
            suggestions.overrides_of(fields),
            [what[0] + lost],
        )
    if train and train.method == "qlora" and cluster.accelerator == "tpu":
        reason, what = "there is no bitsandbytes on a TPU, and QLoRA needs it", [*what, "tune with LoRA"]
        train, overrides = train.model_copy(update={"method": "lora"}), [*overrides, "train.method=lora"]
    made, changes = _bare_plan(cluster), []
    with contextlib.suppress(InputError):
        freed = job.model_copy(update={"engine": None, "environment": None, "train": train})
        suited, wanted = defaults.choose_environment(dataclasses.replace(job_file, job=freed), cluster)
        made = size(suited, wanted, cluster, inputs, with_changes).plan
        overrides += [f"{key}={getattr(suited, key)}" for key in ("engine", "environment") if getattr(job, key)]
        first = Change(", and ".join(what), overrides)
        changes = [first] if made.fits else [first.then(each) for each in made.changes]
    if not changes:  # then the refusal's own advice is all that there is
        reason = refusal.partition(": ")[2].rstrip(".")
    counts = {name: value for name, value in vars(made).items() if name in ("model", "parameters")}
    return dataclasses.replace(_bare_plan(cluster), fits=False, reasons=[reason], changes=changes, **counts)


def _bare_plan(cluster: Cluster) -> Plan:
    config, hosts = _config_of(cluster), len(cluster.hosts)
    if isinstance(config, CloudConfig):
        offer = pulumi_source.offer_of(config)
        price = cluster.price_per_hour or offer.price_per_hour
        return Plan(cluster.stack, offer.summary, price, notes=offer.price_notes)
    devices = f"{cluster.hosts[0].slots} x {cluster.device_name or cluster.accelerator.upper()}"
    where = " on this machine" * cluster.is_this_machine
    price = cluster.price_per_hour or (None if config else 0)
    return Plan(cluster.stack, f"{hosts} host{'s' * (hosts > 1)}{where} with {devices}{' each' * (hosts > 1)}", price)


def _config_of(cluster: Cluster) -> AnyConfig | None:
    if not stacks.source_of(cluster.kind).uses_pulumi:
        return None
    known = stacks.cached_stack(cluster)
    with contextlib.suppress(InputError):
        workspace = known.workspace if known and known.cluster else stacks.cloud_workspace(cluster.stack)
        return workspace.config() if workspace else None
    return None
