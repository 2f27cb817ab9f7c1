"""Decides what the controller does next, given what it sees on the hosts. It does no input or output."""

from collections.abc import Sequence
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Status, Upload

# Once an attempt is over anyway, a host that does not answer is waited for this long.
_UNREACHABLE_SECONDS = 30


@dataclass(frozen=True)
class HostObservation:
    """One host at one moment. Without `status`, it has no trace of an agent for this attempt."""

    worker: int
    status: Status | None = None
    agent_alive: bool = False
    was_started: bool = False
    unreachable: str = ""  # the error, if the host did not answer
    unreachable_seconds: float = 0
    loss: str = ""  # why the provider says that the host is gone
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
        """Whether an agent was started there and has left no trace, as on a host that was replaced."""
        return bool(self.was_started or self.loss) and not (self.unreachable or self.status)

    @property
    def agent_died(self) -> bool:
        return bool(self.status and not self.status.ended and not self.agent_alive)

    @property
    def has_given_up(self) -> bool:
        """Whether the job there has failed or been stopped, so that the attempt can no longer succeed."""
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
        """Whether nothing more will happen on this host in this attempt."""
        return not self.agent_alive and (self.is_wiped or bool(self.status and self.status.ended))


@dataclass(frozen=True)
class Decision:
    """The workers whose agents to start and to end, and whether the attempt is over."""

    start: list[int]
    end: list[int]
    finish: bool
    may_save: bool = False  # before those in `end` stop


def decide(observations: Sequence[HostObservation], stop: bool, abandon: bool = False) -> Decision:
    """Return the next actions. With `abandon`, the job may not save and no host is waited for.

    A host that is merely unreachable may be working, so nothing is ended on that account alone.
    """
    if not stop and not any(host.has_given_up for host in observations):
        unstarted = [host.worker for host in observations if host.is_unstarted]
        frozen = [host.worker for host in observations if host.is_frozen]  # after their job has succeeded
        return Decision(start=unstarted, end=frozen, finish=all(host.is_over for host in observations))

    # Agents that are told to end tell their peers. With none reachable, the job may well be running.
    may_give_up = abandon or not all(host.unreachable for host in observations)

    def is_done(host: HostObservation) -> bool:
        waited = abandon or host.unreachable_seconds > _UNREACHABLE_SECONDS
        return host.is_over or (bool(host.unreachable) and may_give_up and waited)

    end = [host.worker for host in observations if not (host.unreachable or host.is_over or host.is_wiped)]
    is_healthy = not abandon and not any(host.has_given_up or host.is_frozen for host in observations)
    return Decision(start=[], end=end, finish=all(map(is_done, observations)), may_save=is_healthy)
