"""How a host reaches a bucket. It is apart from `bucket`, so that naming a bucket does not import obstore."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metadata:
    """A cloud's metadata server, from which a host gets its own keys and the cloud's notices."""

    cloud: str
    url: str
    terminates_at: float | None = None  # a Unix time, if the cloud has fixed one in advance


@dataclass(frozen=True)
class BucketAccess:
    """Where a bucket is. With `identity` a host has keys of its own, and otherwise the controller lends it some."""

    url: str
    region: str = ""
    endpoint: str = ""
    identity: Metadata | None = None

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]
