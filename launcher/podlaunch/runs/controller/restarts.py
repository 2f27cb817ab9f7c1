"""Decides whether a failed attempt is restarted, from what caused the failure. Does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from podlaunch.runs.record import Attempt
from podlaunch.runs.verdict import CLOUD_CAUSES

# The default for limits.max_restarts on a cloud, where hosts bill while a failed run waits for its owner.
CLOUD_RESTARTS = 3
_MAX_PREEMPTIONS_WITHOUT_CHECKPOINT = 10  # in a row, with no checkpoint between them


@dataclass(frozen=True)
class Choice:
    """Whether to restart. `why_not` is for the user, and is empty if there is nothing to explain."""

    restart: bool
    why_not: str = ""


def choose(attempts: Sequence[Attempt], max_restarts: int, is_spot: bool, is_block_extended: bool = False) -> Choice:
    """Decide whether the last attempt, which has its verdict, is followed by another.

    Only the attempts since the user last started or resumed the run count.
    """
    last = attempts[-1]
    series = attempts[len(attempts) - 1 - last.restarts :]
    blames = [attempt.verdict.blame if attempt.verdict else "" for attempt in series]
    if not blames[-1] or last.problem:
        return Choice(False)
    if blames[-1] == "reservation" and not is_block_extended:
        return Choice(False, "Extend the block and run `launch resume`, or move the run with `launch resume --stack`.")
    if blames[-1] in CLOUD_CAUSES:  # these do not count against limits.max_restarts
        recent = series[-_MAX_PREEMPTIONS_WITHOUT_CHECKPOINT:]
        if len(recent) == _MAX_PREEMPTIONS_WITHOUT_CHECKPOINT and not any(attempt.has_committed for attempt in recent):
            return Choice(False, f"{len(recent)} attempts in a row ended before a checkpoint. Save more often.")
        if blames[-1] == "preemption" and not is_spot:
            return Choice(False, "Only spot and preemptible hosts are replaced automatically.")
        return Choice(True)
    if sum(blame not in CLOUD_CAUSES for blame in blames) > max_restarts:
        why_not = f"It has used up its {max_restarts} restarts (limits.max_restarts)." if max_restarts else ""
        return Choice(False, why_not)
    if blames[-1] == "job" and not last.has_committed and len(series) > 1 and _symptom(series[-2]) == _symptom(last):
        return Choice(False, "It failed the same way twice with no checkpoint between, so it is not restarted again.")
    return Choice(True)


def _symptom(attempt: Attempt) -> str:
    return attempt.verdict.symptom if attempt.verdict else ""
