"""How an attempt ended, in words: the first real failure leads, with its next step. Pure."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from podlaunch.runs.decide import HostObservation
from podlaunch.spec.cluster import Cluster
from podlaunch_payload.agent.protocol import Cause, Ending, Outcome

# What another attempt might get past: the job's own error, a fault of a process or a link, the loss of a host, a host
# that the cloud stops for a while, or the end of a Capacity Block, which can be extended.
Blame = Literal["", "job", "fault", "preemption", "maintenance", "reservation"]
CLOUDS_DOING: tuple[Blame, ...] = ("reservation", "preemption", "maintenance")  # the first that applies is blamed

# What a rank says when another rank has gone. A download can be reset too, so the library must be named.
_ECHO = re.compile(
    r"remote process exited|DistNetworkError"
    r"|(gloo|nccl|c10d|TCPStore).*(Connection (closed|reset|refused)|Broken pipe)",
    re.IGNORECASE,
)
_LESS_MEMORY = (
    "Lower per_device_train_batch_size or max_length, or use activation_checkpointing: `launch resume --set` takes "
    "these. Or use `method: lora` or `qlora`, zero_stage 3, or offloading."
)
_ADVICE = (
    (
        r"out of memory|OutOfMemoryError|MemoryError|RESOURCE_EXHAUSTED|can't allocate memory",
        f"Memory ran out. {_LESS_MEMORY}",
    ),
    (
        r"GatedRepoError|gated repo|is restricted\. You must",
        "The model is gated. Accept its terms on the Hub, export HF_TOKEN, and add `secrets: [HF_TOKEN]` to the job.",
    ),
    (
        r"No space left on device|Disk quota exceeded|ENOSPC|PytorchStreamWriter failed|File too large",
        "The disk is full. Free some space under {scratch} on that host; committed checkpoints are safe.",
    ),
    (
        r"busy or unavailable|Device or resource busy|already in use by (another )?process",
        "Another process keeps the device busy. Find it with `launch ssh-all --stack {stack} -- {finder}`, and end it.",
    ),
    (
        r"RepositoryNotFoundError|not a valid model identifier|DatasetNotFoundError",
        "The Hub does not show that name. Check its spelling; a private one needs `secrets: [HF_TOKEN]`.",
    ),
    (
        r"ModuleNotFoundError|No module named",
        "Add the package to the job's `requirements`, or check the module's name.",
    ),
    (r"holds NaN", "Training diverged. Lower learning_rate, or use bf16 in place of fp16."),
    (r"holds no weights|is empty \(shape", "Under ZeRO-3, set stage3_gather_16bit_weights_on_model_save."),
    (
        r"was never heard from",
        "Open all traffic between the hosts, or give their private addresses in the hostfile.",
    ),
    (
        r"its agent was frozen",
        "Something paused its processes, such as SIGSTOP, a debugger or a disk that hangs. Look at that host.",
    ),
    (
        r"no host has shown output",
        "A rank may be frozen. If the job is just quiet, raise limits.stall_seconds.",
    ),
)


@dataclass(frozen=True)
class Verdict:
    state: Outcome
    exit_code: int
    message: str = ""
    blame: Blame = ""
    symptom: str = ""  # equal when the job fails the same way again
    is_at_limit: bool = False


def judge(
    sights: Sequence[HostObservation], cluster: Cluster, stop_requested: bool, saw_failure: bool = False
) -> Verdict:
    endings = {sight.worker: ending for sight in sights if (ending := _ending_of(sight))}
    if len(endings) == len(sights) and all(ending.outcome == "succeeded" for ending in endings.values()):
        return Verdict("succeeded", 0)
    unreachable = [f"{sight.unreachable} What is on it was not collected." for sight in sights if sight.unreachable]
    timed_out = any(ending.cause == "deadline" for ending in endings.values())
    # The controller also asks hosts to stop after a failure, so only a request that came first counts.
    was_asked_first = not saw_failure and any(ending.cause == "request" for ending in endings.values())
    was_asked_first &= not any(ending.outcome == "failed" and not ending.is_after_peer for ending in endings.values())
    meant_to_stop = stop_requested or timed_out or was_asked_first
    # Hosts' clocks disagree, so the time only orders failures of which the hosts themselves could not tell the first.
    failures = sorted(
        (item for item in endings.items() if item[1].outcome == "failed"),
        key=lambda item: (_is_echo(item[1]), item[1].is_after_peer, item[1].time),
    )
    if meant_to_stop and all(_is_echo(ending) or ending.cause in CLOUDS_DOING for _, ending in failures):
        reason = ["It reached its limit of time or cost."] if timed_out else []
        return Verdict("stopped", 3 if unreachable else 1, "\n".join(reason + unreachable), is_at_limit=timed_out)
    if not failures:
        return Verdict(
            "failed", 3 if unreachable else 1, "\n".join(unreachable) or "The hosts stopped each other.", "fault"
        )
    worker, first = failures[0]
    lines = [f"{cluster.label(worker)}: {_summary(first)}"]
    lines += [f"    {line}" for line in first.tail.splitlines()]
    lines += [_aftermath(cluster.label(other), ending) for other, ending in endings.items() if other != worker]
    lines += unreachable
    if advice := _advice(first, cluster, worker):
        lines.append(f"Next: {advice}")
    exit_code, message = 3 if unreachable and first.cause == "silence" else 1, "\n".join(lines)
    for blame in CLOUDS_DOING:
        if any(ending.cause == blame for ending in endings.values()):
            return Verdict("failed", exit_code, message, blame)
    if first.cause == "model":
        return Verdict("failed", exit_code, message)  # the same steps would give the same model
    if first.cause in ("rank", "engine") and (first.exit_code or 0) > 0 and not _is_echo(first):
        return Verdict("failed", exit_code, message, "job", _symptom(first))
    return Verdict("failed", exit_code, message, "fault")


def _symptom(ending: Ending) -> str:
    """Without numbers, which differ between attempts: ranks, ports, sizes and times."""
    errors = re.findall(r"(?m)^[\w.]*(?:Error|Exception|error)\b.*", ending.tail)
    return f"{ending.exit_code} {re.sub(r'[0-9]+', '', errors[-1]) if errors else ''}"[:300]


def _ending_of(sight: HostObservation) -> Ending | None:
    if sight.loss:
        cause: Cause = "maintenance" if sight.is_in_maintenance else "preemption"
        return Ending("failed", cause, 0, f"the provider says that {sight.loss}")
    if sight.is_wiped:
        return Ending("failed", "agent", 0, "the run's folder is gone: the disk was wiped, or the host replaced")
    if sight.has_stalled:
        return Ending("failed", "stall", 0, "the job stalled: its agent was frozen")
    return sight.status.ending if sight.status else None


def _is_echo(ending: Ending) -> bool:
    """A failure that another host's end brought about. Hosts' clocks are too far apart to tell by time."""
    last_lines = "\n".join(ending.tail.splitlines()[-8:])
    return ending.cause == "silence" or (ending.cause == "rank" and bool(_ECHO.search(last_lines)))


def _summary(ending: Ending) -> str:
    if ending.cause != "rank" or ending.exit_code is None:
        return ending.message
    if ending.exit_code >= 0:
        return f"rank {ending.rank} failed with exit code {ending.exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(-ending.exit_code, f"signal {-ending.exit_code}")
    return f"rank {ending.rank} was killed by {name} (exit code {128 - ending.exit_code})"


def _aftermath(label: str, ending: Ending) -> str:
    if ending.outcome == "failed":
        return f"{label}: {'as a result' if _is_echo(ending) else 'then'}, {_summary(ending)}"
    return f"{label}: {'had finished' if ending.outcome == 'succeeded' else 'stopped by podlaunch'}"


def _advice(ending: Ending, cluster: Cluster, worker: int) -> str:
    # From the end, since an earlier line may be a warning that the job survived.
    for line in reversed(f"{ending.tail}\n{ending.message}".splitlines()):
        for pattern, advice in _ADVICE:
            if re.search(pattern, line, re.IGNORECASE):
                finder = "nvidia-smi" if cluster.accelerator == "gpu" else "ps -ef"
                return advice.format(scratch=cluster.hosts[worker].scratch, stack=cluster.stack, finder=finder)
    if ending.exit_code == -signal.SIGKILL:
        return f"Unless somebody killed it, the host ran out of memory. {_LESS_MEMORY}"
    return ""
