"""The plan of a job on a stack, as `launch plan` reports it."""

import dataclasses
from dataclasses import dataclass, field

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import choose_sharding, duration, state_bytes, suggestions
from podlaunch.sizing.choose_sharding import SizedSharding
from podlaunch.sizing.needs import Needs, gib
from podlaunch.sizing.suggestions import Change
from podlaunch.sizing.workload import Workload

SLOW_PROCESSORS = "processors are slow for a model of this size"


@dataclass(frozen=True)
class PlannedStrategy:
    """`zero_stage` is 0 without DeepSpeed. `chosen` lists what the job left open."""

    zero_stage: int = 0
    offload_optimizer: str = "none"
    offload_param: str = "none"
    gradient_checkpointing: bool = False
    fsdp: str | None = None
    chosen: list[str] = field(default_factory=list)
    description: str = ""


@dataclass(frozen=True)
class Plan:
    """`fits` is None where it cannot be told, and `reasons` then says why. Pairs are ranges, and sizes bytes."""

    stack: str
    hardware: str
    price_per_hour: float | None
    fits: bool | None = None
    reasons: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # against this stack, though the job would run
    changes: list[Change] = field(default_factory=list)
    engine: str | None = None
    model: str | None = None
    parameters: int | None = None
    text_parameters: int | None = None
    active_parameters: int | None = None
    trained_parameters: int | None = None
    strategy: PlannedStrategy = field(default_factory=PlannedStrategy)
    passed_over: list[str] = field(default_factory=list)
    memory: Needs | None = None
    checkpoint_bytes: int | None = None
    saves: int | None = None
    rows: int | None = None
    tokens: int | None = None
    steps: int | None = None
    global_batch: int | None = None
    longest_batch: int | None = None
    step_seconds: tuple[float, float] | None = None
    hours: tuple[float, float] | None = None
    cost: tuple[float, float] | None = None
    assumption: str = ""
    measured_in: str | None = None
    notes: list[str] = field(default_factory=list)
    tight: bool = False  # it fits, with less of a device to spare than the estimate may be wrong by
    warnings: list[str] = field(default_factory=list)  # of settings that will have no effect, or may fail


def describe(sharding: Sharding) -> str:
    parts = [sharding.name]
    for what, place in (("optimizer", sharding.offload_optimizer), ("weights", sharding.offload_param)):
        parts += [f"{what} on {'NVMe' if place == 'nvme' else 'CPU'}"] * (place != "none")
    return ", ".join(parts + ["gradient checkpointing"] * sharding.checkpointing)


def tightness(plan: Plan) -> str:
    """Returns the warning for a plan that is `tight`."""
    assert plan.memory
    device = plan.memory.device
    advice = "".join(f". It would have more room if you {each.description}: {each.flags}" for each in plan.changes)
    needed = f"{gib(device.needed)} of a device's {gib(device.available)} GiB"
    return f"it needs about {needed}, and may run out of memory{advice}"


def with_workload(plan: Plan, work: Workload, options: list[SizedSharding], chosen: SizedSharding) -> Plan:
    sharding, price = chosen.sharding, plan.price_per_hour
    reasons = [*_obstacles(work), *chosen.needs.shortfalls]
    is_known = bool(chosen.needs.device.available)
    left_open = list(choose_sharding.settings_for(work.recipe, sharding))
    layout = (sharding.zero_stage, sharding.offload_optimizer, sharding.offload_param, sharding.checkpointing)
    faster = [] if reasons else options[: options.index(chosen)]
    took = duration.of(work, sharding)
    hours = None if reasons else took.hours
    return dataclasses.replace(
        plan,
        fits=False if reasons else is_known or None,
        reasons=reasons or ([] if is_known else [f"the memory of stack {plan.stack}'s devices is not known"]),
        tight=not reasons and chosen.needs.device.is_tight,
        caveats=_caveats(work),
        warnings=work.engine.warnings(work.recipe, work.machines.kind),
        trained_parameters=work.trained,
        strategy=PlannedStrategy(*layout, sharding.fsdp, left_open, describe(sharding)),
        passed_over=[
            f"{describe(each.sharding)}: {'; '.join(each.needs.shortfalls)}"
            for each in faster
            if each.needs.shortfalls
            and each.sharding.checkpointing == sharding.checkpointing
            and (each.sharding.offload_param == "none" or sharding.offload_param != "none")
        ],
        memory=chosen.needs,
        checkpoint_bytes=state_bytes.checkpoint_bytes(work, sharding),
        saves=work.saves,
        rows=work.corpus.rows,
        tokens=work.tokens,
        steps=work.steps,
        global_batch=work.batch * work.accumulation * work.machines.devices,
        longest_batch=work.length,
        step_seconds=None if reasons else took.step_seconds,
        hours=hours,
        cost=(hours[0] * price, hours[1] * price) if hours and price is not None else None,
        assumption=took.assumption if hours else "",
        measured_in=took.measured_in,
    )


def change_for(work: Workload, plan: Plan) -> Change | None:
    """Returns what would make the job fit, or give a tight one more room. None if only mending the job would help."""
    if work.adapted.problem:
        return None
    return suggestions.smallest(work) if plan.fits is False else suggestions.roomier(work) if plan.tight else None


def _obstacles(work: Workload) -> list[str]:
    found = [f"the job asks for bf16, and the {work.machines.device} has no bf16"] * work.lacks_bf16
    return found + [work.adapted.problem.rstrip(". ")] * bool(work.adapted.problem)


def _caveats(work: Workload) -> list[str]:
    machines, found = work.machines, []
    if not machines.has_bf16 and not work.lacks_bf16:
        found.append(f"the {machines.device} has no bf16, and in fp16 some models overflow")
    if machines.kind == "cpu" and work.model.parameters > 10**9:
        found.append(SLOW_PROCESSORS)
    if work.unquantized_experts:
        found.append(f"QLoRA saves little here: {work.unquantized_experts}")
    return found
