"""A stack's hosts, as all the code above provisioning sees them."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from podlaunch.errors import InputError
from podlaunch_payload.agent.layout import HostFolders


@dataclass(frozen=True)
class Route:
    """How to log in to one SSH server."""

    address: str
    port: int
    user: str
    identity_files: tuple[str, ...] = ()
    identities_only: bool = False
    identity_agent: str | None = None
    proxy_command: str | None = None
    jump: "Route | None" = None
    connect_timeout: float | None = None
    known_hosts: tuple[str, ...] = ()  # read, and never written
    host_key_alias: str | None = None
    certificate_files: tuple[str, ...] = ()
    refuses_unknown_hosts: bool = False  # StrictHostKeyChecking yes
    address_family: str = "any"  # any, inet or inet6
    bind_address: str | None = None
    unused_settings: tuple[str, ...] = ()  # the keywords of its ssh_config that podlaunch does not act on

    @property
    def endpoint(self) -> str:
        """Return a name that is unique among a stack's servers: two jump hosts may each have a 10.0.0.5 behind them."""
        via = self.jump.endpoint if self.jump else self.proxy_command
        return f"{self.address}:{self.port} via {via}" if via else f"{self.address}:{self.port}"


@dataclass(frozen=True)
class Host:
    name: str
    instance_id: str
    route: Route
    host_key: str | None = None  # when the stack knows it; otherwise it is pinned on first contact
    private_address: str = ""
    machine: str = ""
    scratch: str = ""
    cache: str = ""
    slots: int = 1  # its GPUs or TPU chips, or how many ranks it runs on processors

    @property
    def folders(self) -> HostFolders:
        return HostFolders(Path(self.scratch), Path(self.cache), self.machine)


@dataclass(frozen=True)
class HostCapacity:
    """The least that any one of a stack's hosts has. Sizes are in bytes, and 0 means not known."""

    device: int = 0  # the memory of one accelerator
    memory: int = 0
    scratch: int = 0
    cores: int = 0


@dataclass(frozen=True)
class Cluster:
    """A stack's hosts and what they have. Runs store it, so its fields keep their names."""

    stack: str
    kind: str  # a key of the table of stack sources, or of the table of kinds of host
    state_folder: str
    hosts: list[Host] = field(default_factory=list)
    accelerator: str = "cpu"  # cpu, gpu or tpu
    device_name: str = ""
    platform: str = ""
    price_per_hour: float = 0
    is_this_machine: bool = False
    zone: str = ""
    store: str = ""  # the URL of the stack's bucket
    profile: str = ""  # of AWS, with which this machine reaches buckets
    idle_minutes: float | None = None  # None if the hosts never end themselves; 0 if only a run makes them
    room: HostCapacity = HostCapacity()  # measured on adopted hosts; for rented hosts, see `HostKind.hardware`

    def workers(self, selection: str | None = None) -> list[int]:
        return select_workers(selection, len(self.hosts))

    def label(self, worker: int) -> str:
        return f"worker {worker} ({self.hosts[worker].name})"


def select_workers(selection: str | None, count: int) -> list[int]:
    """Return the workers that a selection such as `0,2-3` names, or all of them for None."""
    if selection is None or selection == "all":
        return list(range(count))
    chosen: set[int] = set()
    for part in selection.split(","):
        span = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise InputError(
                f"--worker {selection}: the workers are 0 to {count - 1}. Give numbers and ranges, as in 0,2-3."
            )
        chosen.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return sorted(chosen)
