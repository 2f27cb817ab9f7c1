"""Chooses the one step that all hosts hand in next. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Status


@dataclass(frozen=True)
class SealedSteps:
    """The steps that a host has sealed and still keeps."""

    sealed: Sequence[int]
    is_final: bool
    needed: Sequence[int] = ()  # steps that a later one must not overtake
    has_succeeded: bool = False

    @staticmethod
    def of(status: Status) -> "SealedSteps":
        has_succeeded = status.ended and status.ending is not None and status.ending.outcome == "succeeded"
        return SealedSteps(status.sealed, status.ended, status.needed, has_succeeded)

    def will_never_have(self, step: int) -> bool:
        return step not in self.sealed and (self.is_final or max(self.sealed, default=-1) > step)


def choose_step(
    shelves: Sequence[SealedSteps], newest_commit: int, named: int | None, void: Collection[int], is_keeping_up: bool
) -> int | None:
    """A step that all hosts have: the next while collecting keeps up with saving, and else the newest.

    Without one, a step that the slower hosts can still reach. It stays named, and so unpruned, while they
    catch up; otherwise hosts that drift apart by more than they keep would never have a step in common.
    A step that is needed, as the best is, goes before any later one.
    """
    open_steps = {
        step
        for shelf in shelves
        for step in shelf.sealed
        if step > newest_commit and step not in void and not any(other.will_never_have(step) for other in shelves)
    }
    whole = [step for step in open_steps if is_whole(shelves, step)]
    if whole:
        chosen = min(whole) if is_keeping_up else max(whole)
    elif open_steps:
        chosen = named if named is not None and named in open_steps else max(open_steps)
    else:
        return None
    return min([chosen, *(step for shelf in shelves for step in shelf.needed if step in open_steps)])


def is_whole(shelves: Sequence[SealedSteps], step: int) -> bool:
    return all(step in shelf.sealed for shelf in shelves)
