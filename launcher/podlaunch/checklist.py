"""What `doctor` and `rehearse` report."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["passed", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    """The result of one check. `worker` is None if it is about this machine, or the stack or job as a whole."""

    name: str
    status: Outcome
    detail: str
    remedy: str = ""
    worker: int | None = None


@dataclass(frozen=True)
class Checklist:
    """The results of several checks. `ok` is true if none has failed."""

    ok: bool
    checks: list[Check]

    @staticmethod
    def of(checks: list[Check]) -> "Checklist":
        return Checklist(all(check.status != "failed" for check in checks), checks)
