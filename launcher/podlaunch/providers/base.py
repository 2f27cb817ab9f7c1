"""What any cloud says of a stack's machines and bucket. A cloud is one module and one entry in `_MODULES`."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, cast

from podlaunch.spec.outputs import Provider

# A queued machine is only a request so far. A dead one never runs again, but exists and may hold quota.
State = Literal["queued", "starting", "running", "stopped", "dead"]


@dataclass(frozen=True)
class Machine:
    """An instance, a TPU node or a queued request, under the id that Pulumi has for it."""

    id: str
    state: State
    said: str  # the state in the cloud's own word
    is_in_maintenance: bool = False  # it may not answer for hours, and then runs again

    def __str__(self) -> str:
        return f"{self.id} is {self.said}"


@dataclass(frozen=True)
class BucketUsage:
    objects: int
    bytes: int


class Cloud(Protocol):
    def machine_ids(self, provider: Provider, instance_ids: Sequence[str], /) -> Sequence[str]:
        """The machines that these workers run on."""

    def machines(self, provider: Provider, instance_ids: Sequence[str], /) -> list[Machine]:
        """Those that still exist, whether listed or found by the stack's name."""

    def remove(self, provider: Provider, machines: Sequence[Machine], /) -> None:
        """Returns when they are gone."""

    def host_keys(self, provider: Provider, instance_ids: Sequence[str], /) -> list[list[str]]:
        """What each worker has published, which may be nothing."""

    def ensure_bucket(self, provider: Provider, bucket: str, labels: dict[str, str], /) -> None: ...

    def bucket_region(self, provider: Provider, bucket: str, /) -> str | None:
        """None if there is no such bucket."""

    def holdings(self, provider: Provider, bucket: str, /) -> BucketUsage | None:
        """None if there is no such bucket."""

    def delete_bucket(self, provider: Provider, bucket: str, /) -> None: ...


_MODULES = {"ec2": "podlaunch.providers.aws.ec2", "tpu": "podlaunch.providers.google.tpu"}


def cloud_of(provider: Provider) -> Cloud:
    return cast(Cloud, importlib.import_module(_MODULES[provider.kind]))
