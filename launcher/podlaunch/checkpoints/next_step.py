"""Chooses the step that is copied from all hosts next. It does no input or output."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Status


@dataclass(frozen=True)
class SealedSteps:
    """The steps that a host has sealed and still keeps."""

    sealed: Sequence[int]
    is_final: bool  # the host will seal no more
    needed: Sequence[int] = ()  # steps that a later one must not overtake
    has_succeeded: bool = False

    @staticmethod
    def of(status: Status) -> "SealedSteps":
        has_succeeded = status.ended and status.ending is not None and status.ending.outcome == "succeeded"
        return SealedSteps(status.sealed, status.ended, status.needed, has_succeeded)

    def will_never_have(self, step: int) -> bool:
        return step not in self.sealed and (self.is_final or max(self.sealed, default=-1) > step)


def choose_step(
    hosts: Sequence[SealedSteps], newest_commit: int, target: int | None, skipped: Collection[int], is_keeping_up: bool
) -> int | None:
    """Return the step to collect next, or None.

    Of the steps that all hosts have, that is the oldest while collecting keeps up with saving, and otherwise the
    newest. If there is none, it is a step that the slower hosts can still reach. That step stays the `target`, which
    hosts do not delete, while they catch up. Otherwise hosts that drift apart by more than they keep would never
    have a step in common.

    A step that is needed, such as the best, goes before any later one.
    """
    open_steps = {
        step
        for host in hosts
        for step in host.sealed
        if step > newest_commit and step not in skipped and not any(other.will_never_have(step) for other in hosts)
    }
    whole = [step for step in open_steps if is_whole(hosts, step)]
    if whole:
        chosen = min(whole) if is_keeping_up else max(whole)
    elif open_steps:
        chosen = target if target is not None and target in open_steps else max(open_steps)
    else:
        return None
    return min([chosen, *(step for host in hosts for step in host.needed if step in open_steps)])


def is_whole(hosts: Sequence[SealedSteps], step: int) -> bool:
    """Return whether every host has sealed the step."""
    return all(step in host.sealed for host in hosts)
