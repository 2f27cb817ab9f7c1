"""The requests and replies of the tasks, shared by the launcher and the hosts.

A new launcher may run a task in the payload of an attempt that an earlier release started. So no key, flag or line
that is defined here may change, and a task has to work without any key that is added.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NotRequired, Self, TypedDict, TypeVar

Request = TypeVar("Request")
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Task(Generic[Request, Reply]):
    """A task that reads its request as JSON on standard input, and prints its reply as a last line of JSON."""

    module: str  # in this package

    def serve(self, handler: Callable[[Request], Reply]) -> str:
        """Pass the request on standard input to `handler`, and return the line to print."""
        return json.dumps(handler(json.load(sys.stdin)))


class AssembleRequest(TypedDict):
    base: str  # the folder of a whole model
    adapters: list[str]  # oldest first
    target: str
    merges: bool  # if false, the target has the base's weights, and only the adapters' other files
    trust_remote_code: bool


class CollectiveRequest(TypedDict):
    library: str  # torch, torch_xla or jax
    kind: str  # cpu, gpu or tpu
    bytes: int
    address: str  # this host's private address
    ranks: int  # on all hosts
    slots: int  # on this host
    first_rank: int


class RankTimes(TypedDict):
    computing: float  # seconds for a matrix product, or 0 if it was not timed
    seconds: float  # for the all-reduce
    is_right: bool


class CollectiveReply(TypedDict):
    ranks: list[RankTimes]
    efa_cards: int


class ExportRequest(TypedDict):
    model: str
    base: str | None  # None for the base model that the adapter names
    revision: str | None
    merged: str | None  # the folder to merge the adapter into, if it is to be merged
    destination: str | None  # a bucket's or the Hub's URL, if the model is to be sent
    access: NotRequired[dict[str, Any]]  # the credentials for `destination`
    trust_remote_code: bool


class ExportReply(TypedDict):
    files: int
    bytes: int


class GenerateRequest(TypedDict):
    model: str
    base: str | None
    revision: str | None
    four_bit: bool
    trust_remote_code: bool
    questions: list[str]
    max_new_tokens: int


class MiniatureRequest(TypedDict):
    source: str  # a folder with the model's config, and perhaps its tokenizer
    target: str
    changes: dict[str, Any]  # the job's `train.config`
    trust_remote_code: bool
    seed: NotRequired[int]  # of the random weights


class MiniatureReply(TypedDict):
    parameters: int


ASSEMBLE = Task[AssembleRequest, None]("assemble")
COLLECTIVE = Task[CollectiveRequest, CollectiveReply]("collective")
EXPORT = Task[ExportRequest, ExportReply]("export")
GENERATE = Task[GenerateRequest, list[str]]("generate")
MINIATURE = Task[MiniatureRequest, MiniatureReply]("miniature")


class FetchRequest(NamedTuple):
    """What the `fetch` task takes on its command line."""

    model: str
    revision: str | None = None
    config_only: bool = False
    with_weights: bool = True

    def arguments(self) -> list[str]:
        flags = {"--resolve": self.config_only, "--no-weights": not self.with_weights}
        names = [self.model, self.revision] if self.revision else [self.model]
        return [flag for flag, is_set in flags.items() if is_set] + names

    @classmethod
    def parse(cls, arguments: list[str]) -> Self:
        model, *revision = (word for word in arguments if not word.startswith("--"))
        return cls(model, revision[0] if revision else None, "--resolve" in arguments, "--no-weights" not in arguments)


class FetchReply(TypedDict):
    folder: str
    revision: str  # the commit
    bytes: int


# The `ops` task prints this and an op's name when it starts to compile the op.
BUILDING_PREFIX = "building "
# The `fetch` task reports its progress in lines of a size, this, and a rate.
FETCHED_SO_FAR = " GB so far, "


class WheelRequest(TypedDict):
    """The argument of the `wheel` task, as JSON."""

    archive: str
    root: str  # the project's folder in the archive
    folder: str  # where to build
    output: str  # the folder for the wheel
    uv: str
    settings: list[str]  # for the build backend, each as KEY=VALUE
    suffixes: list[str]  # of the project's files that are compiled
    cuda: str  # the release that torch was built with, such as 13.0
    given: list[str]  # the names of the variables that the environment and the job set


class MissingPackages(NamedTuple):
    """The last line of the `ops` task when it exits with MISSING_PACKAGES_EXIT_CODE."""

    problem: str  # such as "lacks OpenMP and libaio"
    packages: list[str]  # Debian's names

    def line(self) -> str:
        return f"{self.problem}: {' '.join(self.packages)}"

    @classmethod
    def parse(cls, line: str) -> Self:
        problem, _, packages = line.strip().partition(": ")
        return cls(problem, packages.split())
