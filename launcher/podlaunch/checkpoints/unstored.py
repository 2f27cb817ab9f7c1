"""Finds the saves that hosts finished but the store does not have, so that none is deleted in silence."""

from collections.abc import Collection, Mapping
from pathlib import Path

from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import Status

# How long a save may be finished on only some hosts before the user is warned.
_LAG_SECONDS, _LAG_SECONDS_ONCE_PASSED = 30, 5
_MARK_ON_EVERY_HOST = "A script that writes .done files must do so even on a host that saves nothing."
_CHECK_PATTERN = (
    "Check that `checkpoints.done` and `done_covers` describe how the script saves, and that it leaves the hosts time "
    "to copy a save before it changes the files."
)


class PartialSaves:
    """Notices, while a job runs, that some hosts do not finish a save that others have."""

    def __init__(self, has_pattern: bool = False) -> None:
        self._has_pattern = has_pattern
        self._first_seen: dict[int, float] = {}
        self._has_warned = False

    def warning(self, statuses: Mapping[int, Status], now: float) -> str | None:
        """Return a warning, once an attempt. `statuses` is by worker, and `now` is from a monotonic clock."""
        if self._has_warned or any(status.ending for status in statuses.values()):
            return None
        saved = {worker: set(status.saved) for worker, status in statuses.items()}
        anywhere = set().union(*saved.values())
        for step in sorted(anywhere - anywhere.intersection(*saved.values())):
            missing_on = [worker for worker, steps in saved.items() if step not in steps]
            is_passed_over = any(max(saved[worker], default=-1) > step for worker in missing_on)
            waited = now - self._first_seen.setdefault(step, now)
            is_late = waited > (_LAG_SECONDS_ONCE_PASSED if step < max(anywhere) else _LAG_SECONDS)
            # A host copies a save that matches a pattern, which may take minutes. Its agent warns if that fails.
            if is_passed_over or (is_late and not self._has_pattern):
                self._has_warned = True
                return (
                    f"checkpoint {step} is finished on some hosts, but not on worker {_listed(missing_on)}. "
                    "A checkpoint is committed only once every host has finished it. "
                    f"{_CHECK_PATTERN if self._has_pattern else _MARK_ON_EVERY_HOST}"
                )
        return None


def unstored_steps(statuses: Mapping[int, Status], stored: Collection[int], keep: int) -> dict[int, list[int]]:
    """Return the saved steps that are neither stored nor pruned by `keep`, each with the workers that lack it."""
    saved = {worker: set(status.saved) for worker, status in statuses.items()}
    missing_on = {
        step: [worker for worker, steps in saved.items() if step not in steps]
        for step in sorted(set().union(*saved.values()))
    }
    whole = [step for step, workers in missing_on.items() if not workers]
    # Saves take the place of older ones only if one of them has reached the store.
    oldest_kept = whole[-keep] if len(whole) >= keep and any(step in stored for step in whole[-keep:]) else -1
    return {step: workers for step, workers in missing_on.items() if step >= oldest_kept and step not in stored}


def warnings_of(unstored: Mapping[int, list[int]]) -> list[str]:
    """Return a warning for each group of steps that are missing on the same workers."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for step, missing_on in unstored.items():
        groups.setdefault(tuple(missing_on), []).append(step)
    return [
        f"{'checkpoints' if len(steps) > 1 else 'checkpoint'} {_listed(steps)} "
        f"{'were' if len(steps) > 1 else 'was'} saved but not committed, since {_reason(missing_on)}. "
        "What the hosts still have of that goes with them; until the stack is down, `launch pull` can fetch it."
        for missing_on, steps in groups.items()
    ]


def spent_paths(status: Status, unstored: Collection[int]) -> list[str]:
    """Return what a host may delete once the attempt is collected, as paths below the attempt's folder."""
    folder = AttemptFolder(Path())
    sealed = [folder.sealed]
    if any(step in unstored for step in status.sealed):
        sealed = [folder.sealed_step(step) for step in status.sealed if step not in unstored]
    return [*map(str, sealed), *(path for path in status.spent if status.spent_steps.get(path) not in unstored)]


def _reason(missing_on: tuple[int, ...]) -> str:
    if missing_on:
        return f"worker {_listed(missing_on)} did not finish the save"
    return "the job saved again, changed the files or ended before the copy to the store was made"


def _listed(numbers: Collection[int]) -> str:
    return ", ".join(map(str, numbers))
