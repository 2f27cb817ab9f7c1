"""The argument and the result of `Engine.launch`."""

from dataclasses import dataclass, field

from podlaunch.errors import InputError
from podlaunch.spec.cluster import Cluster
from podlaunch_payload.agent.layout import AttemptFolder

# The ports that ranks and agents may listen on. They lie below those that kernels give to outgoing connections.
PORTS = range(29400, 30400)


@dataclass(frozen=True)
class Placement:
    """One host's place in an attempt."""

    cluster: Cluster
    worker: int
    folder: AttemptFolder
    environment: str
    python: str
    rendezvous_port: int
    rank_command: list[str]  # starts one rank: the wrapper that runs the job's program

    @property
    def slots(self) -> int:
        return self.cluster.hosts[self.worker].slots

    @property
    def rendezvous_address(self) -> str:
        return self.cluster.hosts[0].private_address

    def require_even_slots(self, engine: str, alternative: str = "") -> None:
        """Raise InputError unless every host has the same number of slots. `alternative` ends the advice."""
        slots = [host.slots for host in self.cluster.hosts]
        if len(set(slots)) > 1:
            raise InputError(
                f"engine: {engine} needs the same slots on every host, and stack {self.cluster.stack} has "
                f"{', '.join(map(str, slots))}. Make them equal in the hostfile{alternative}."
            )


@dataclass(frozen=True)
class Launch:
    """How one host starts its ranks."""

    command: list[str]
    ranks: int  # the number of processes that the command starts on this host
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # written before the command runs: content by path
    interpreter_flags: list[str] = field(default_factory=list)  # between `python` and the job's program
    payload_flags: list[str] = field(default_factory=list)  # added to the built-in trainer's command line
