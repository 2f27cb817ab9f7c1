"""What the controller does next, given what it sees on the hosts. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Status, Upload

# Once an attempt is over anyway, a host that does not answer is waited for this long.
PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class HostObservation:
    """One host at one moment. Without `status`, it has no trace of an agent for this attempt."""

    worker: int
    status: Status | None = None
    agent_alive: bool = False
    was_started: bool = False
    unreachable: str = ""
    unreachable_seconds: float = 0
    loss: str = ""  # the provider's word that the host is gone
    upload: Upload | None = None
    uploader_alive: bool = False
    is_from_store: bool = False  # the host is out of reach, but has stored its outcome
    is_in_maintenance: bool = False  # the loss is only for a while
    is_frozen: bool = False  # its agent lives, but has long shown no sign of working
    froze_in_mid_job: bool = False  # now or earlier

    @property
    def is_unstarted(self) -> bool:
        return not (self.unreachable or self.status or self.was_started or self.loss)

    @property
    def is_wiped(self) -> bool:
        return bool(self.was_started or self.loss) and not (self.unreachable or self.status)

    @property
    def agent_died(self) -> bool:
        return bool(self.status and not self.status.ended and not self.agent_alive)

    @property
    def has_given_up(self) -> bool:
        ending = self.status.ending if self.status else None
        return self.has_failed or bool(ending and ending.outcome != "succeeded")

    @property
    def has_failed(self) -> bool:
        ending = self.status.ending if self.status else None
        return self.is_wiped or self.agent_died or self.has_stalled or bool(ending and ending.outcome == "failed")

    @property
    def has_stalled(self) -> bool:
        """Whether the frozen agent is what went wrong. Once woken, it may report that the job had ended by itself."""
        ending = self.status.ending if self.status else None
        return self.froze_in_mid_job and (ending is None or ending.outcome == "stopped")

    @property
    def is_over(self) -> bool:
        return not self.agent_alive and (self.is_wiped or bool(self.status and self.status.ended))


@dataclass(frozen=True)
class Decision:
    start: list[int]
    end: list[int]
    finish: bool
    may_save: bool = False  # before those in `end` stop


def decide(sights: Sequence[HostObservation], stop: bool, abandon: bool = False) -> Decision:
    """A host that is merely unreachable is not dead: nothing is ended on that account alone."""
    if not stop and not any(sight.has_given_up for sight in sights):
        unstarted = [sight.worker for sight in sights if sight.is_unstarted]
        frozen = [sight.worker for sight in sights if sight.is_frozen]  # after their job has succeeded
        return Decision(start=unstarted, end=frozen, finish=all(sight.is_over for sight in sights))

    # Reachable hosts pass the word on to the others. With none reachable, the job may well be running.
    may_give_up = abandon or not all(sight.unreachable for sight in sights)

    def is_settled(sight: HostObservation) -> bool:
        waited = abandon or sight.unreachable_seconds > PATIENCE_SECONDS
        return sight.is_over or (bool(sight.unreachable) and may_give_up and waited)

    end = [sight.worker for sight in sights if not (sight.unreachable or sight.is_over or sight.is_wiped)]
    is_well = not abandon and not any(sight.has_given_up or sight.is_frozen for sight in sights)
    return Decision(start=[], end=end, finish=all(map(is_settled, sights)), may_save=is_well)
