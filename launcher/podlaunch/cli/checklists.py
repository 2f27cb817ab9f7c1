"""Prints the checks of `doctor` and `rehearse`."""

from __future__ import annotations

from podlaunch import api
from podlaunch.cli import output

_MARKS = {"passed": "ok", "warning": "warn", "failed": "FAIL", "skipped": "skip"}


def show(checklist: api.Checklist, as_json: bool, success_message: str) -> int:
    """Print a checklist and return the exit code. A result that several hosts share is printed once."""
    if as_json:
        output.as_json(checklist)
        return 0 if checklist.ok else 1
    workers_by_result: dict[tuple[str, str, str, str, bool], list[int | None]] = {}
    for check in checklist.checks:
        key = (check.name, check.status, check.detail, check.remedy, check.worker is None)
        workers_by_result.setdefault(key, []).append(check.worker)
    names = list(dict.fromkeys(check.name for check in checklist.checks))
    width = max(map(len, names)) + 2
    indent = " " * (6 + width)
    for (name, status, detail, remedy, _), workers in sorted(
        workers_by_result.items(), key=lambda item: names.index(item[0][0])
    ):
        first, *rest = f"{_workers_label(workers)}{detail}".splitlines()
        output.wrapped(first, indent, f"{_MARKS[status]:<6}{name:<{width}}")
        for line in rest:
            output.line(f"      {line}")
        if remedy:
            output.wrapped(remedy, indent, indent)
    failed = list(dict.fromkeys(check.name for check in checklist.checks if check.status == "failed"))
    output.line(f"\nFailed: {', '.join(failed)}." if failed else f"\n{success_message}")
    return 0 if checklist.ok else 1


def _workers_label(workers: list[int | None]) -> str:
    listed = output.ranges(sorted({worker for worker in workers if worker is not None}))
    if not listed:
        return ""
    return f"workers {listed}: " if len(set(workers)) > 1 else f"worker {listed}: "
