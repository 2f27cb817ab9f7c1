"""What runs have made: checkpoints, collected files, and the model's answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from podlaunch.api.monitoring import RunStatus, status
from podlaunch.errors import RefusedError
from podlaunch.progress import Event, Report, ignore, size_text
from podlaunch.runs import controller_process, record, relocation
from podlaunch.runs.controller.driver import Controller
from podlaunch.runs.definition import Definition
from podlaunch.runs.results import answers, extra_files, model_host, takeover
from podlaunch.runs.storage.table import storage_of
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch_payload.store import commits


@dataclass(frozen=True)
class Checkpoint:
    """`damaged` names a file that fails its hash; it is looked for only when verifying.

    `step` counts through all the run's stages, and `stage_step` within `stage`. Each stage has at most one `best`.
    """

    step: int
    bytes: int
    attempt: int
    path: str
    damaged: str | None = None
    stage: int = 1
    stage_step: int | None = None
    best: bool = False


def checkpoints(name: str | None = None, *, verify: bool = False, report: Report = ignore) -> list[Checkpoint]:
    """The committed checkpoints, oldest first. `report` hears first what verifying a bucket's would cost."""
    run = takeover.find(name, ignore)
    controller_process.catch_up(run)
    storage = storage_of(run)
    committed = list(commits.by_step(commits.committed(storage.store)).values())
    best = commits.best_steps(committed)
    if verify:
        storage.warn_of_download("verifying", sum(commit.size for commit in committed), report)

    return [
        Checkpoint(
            commit.id.step,
            commit.size,
            commit.id.attempt,
            storage.checkpoint_location(commit.id),
            commits.first_damaged_file(storage.store, commit) if verify else None,
            commit.origin.stage,
            commit.id.step - commit.origin.start,
            commit.id.step in best,
        )
        for commit in committed
    ]


def collect(
    name: str | None = None,
    *,
    checkpoints: bool = False,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> RunStatus:
    """Fetch what an ended run has on the hosts or in its bucket, and lay `runs/NAME/` out again.

    A bucket's checkpoints come only with `checkpoints`. A live run collects by itself.
    """
    run = takeover.find(name, report)
    if not controller_process.catch_up(run, wait_for_collecting=True).is_final:
        report(Event("phase", f"Run {run.name} is live, and collects its checkpoints and logs as they appear"))
        return status(run.name)
    with controller_process.exclusive(run, "It collects by itself."), Session(ask_passphrase) as session:
        run.also_report = report
        relocation.require(run)
        takeover.take_in_attempts(run)
        Controller(run, session).collect_again(checkpoints)
        extra_files.fetch(run, session)
    return status(run.name)


def generate(
    name: str | None,
    questions: str | Sequence[str],
    *,
    max_new_tokens: int = answers.MAX_NEW_TOKENS,
    on: Literal["here", "stack"] | None = None,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> list[str]:
    """The model's answers, by greedy decoding through its chat template.

    By default on this machine's processors, and on the run's stack if the model is too large for its memory.
    """
    run = record.find_run(name)
    controller_process.follow_move(run)
    stored = Definition.load(run.folder)
    needed, free = answers.memory_needed(run), answers.memory_here()
    too_large = f"the model needs about {size_text(needed)} of memory, and this machine has {size_text(free)} free"
    with Session(ask_passphrase) as session:
        if on == "here":
            controller_process.model_of(run)
        if (held := model_host.uncollected(session, run, report)) is not None:
            holder = held
        elif on == "here" or (on is None and needed <= free):
            holder = model_host.here(session, run, report)
        elif (held := model_host.on_stack(session, run, report)) is not None:
            holder = held
        else:
            lack = f"no host of stack {run.header.stack} holds it any more"
            raise RefusedError(
                f"{lack}. Use `--on here`." if on else f"{too_large}; and {lack}. Add `--on here` to try all the same."
            )
        report(Event("phase", f"Loading {holder.model} on {holder.remote.label}"))
        return answers.ask(
            holder, stored.job, [questions] if isinstance(questions, str) else list(questions), max_new_tokens
        )
