"""The requests that a command makes of the pool itself, and not of a host.

A pool serves only the version of the code that started it, so these are not a stored format and may change freely.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args


class Caller(NamedTuple):
    """A command's first message. A connection is made with the settings of the command that first needs it."""

    environ: Mapping[str, str]
    timeout: float


class Unlock(NamedTuple):
    """Unlock a private key. The reply says whether the passphrase was right."""

    path: str
    passphrase: str


class Disconnect(NamedTuple):
    """Close the connections to a stack's hosts."""

    state_folder: str


class CachedCluster(NamedTuple):
    """Keep a stack's hosts in memory, so that commands need not read the stack's files while those are unchanged."""

    context: str  # from `address.context_of`
    cluster: str  # encoded as a record
    targets: list[str]  # each worker's `Remote.target`
    variables: list[dict[str, str]]  # each worker's environment variables
    stamps: Mapping[str, Sequence[int]]  # of the files that the cluster was read from, by path
    until: float | None  # when the entry expires even if no file has changed


class LookUpCluster(NamedTuple):
    """Ask for the record of a cached cluster. The reply is None unless all the selected workers are connected."""

    context: str
    selection: str | None


Message = Caller | Unlock | Disconnect | CachedCluster | LookUpCluster
_TYPES: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, *message]).encode()


def decode(raw: bytes) -> Message:
    name, *fields = json.loads(raw)
    return _TYPES[name](*fields)
