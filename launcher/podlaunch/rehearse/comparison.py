"""What an attempt of a rehearsal did, and whether a resumed one did the same."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from podlaunch.checklist import Check
from podlaunch.report import metric_lines
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage import logs
from podlaunch.runs.storage.table import storage_of
from podlaunch_payload.store import commits
from podlaunch_payload.store.commits import Manifest

_WEIGHTS = (".safetensors", "model.bin")
# Sums in another order move a 16-bit loss by a unit or two of its last place, which is about 0.4%.
_LOSS_TOLERANCE = 0.01
_ADVICE = (
    "Some state is not saved or not restored. Keep the optimizer, the random numbers and the place in the data in "
    "the checkpoint, and seed whatever else is random."
)


@dataclass(frozen=True)
class Evidence:
    """Files are hashes by worker and path."""

    records: list[dict[str, Any]]
    checkpoints: dict[int, dict[tuple[int, str], str]]
    results: dict[tuple[int, str], str]

    def series(self, key: str) -> dict[int, Any]:
        return {record["step"]: record[key] for record in self.records if key in record}

    @property
    def weights(self) -> dict[tuple[int, str], str]:
        return {
            key: sha for key, sha in self.results.items() if key[1].startswith("model/") and key[1].endswith(_WEIGHTS)
        }


def of(run: RunRecord, attempt: int) -> Evidence:
    records: list[dict[str, Any]] = []
    for worker in range(run.header.workers):
        with contextlib.suppress(OSError):
            records += map(_record, logs.stored_metrics(run, attempt, worker).read_bytes().splitlines())
    store = storage_of(run).store
    saved = filter(None, (commits.read_commit(store, step) for step in commits.steps_of(store, attempt)))
    results = commits.read_manifests(store, commits.results_prefix(attempt), run.header.workers)
    return Evidence(
        list(filter(None, records)), {each.id.step: _hashes(each.manifests) for each in saved}, _hashes(results)
    )


def _record(line: bytes) -> dict[str, Any]:
    """Return the line's record, with its step counted through all stages."""
    record = metric_lines.parse(line)
    return {} if (step := metric_lines.step_of(record)) is None else record | {"step": step}


def _hashes(manifests: list[Manifest]) -> dict[tuple[int, str], str]:
    return {(each.worker, entry.path): entry.sha256 for each in manifests for entry in each.files}


def started_over(resumed: Evidence, step: int) -> bool:
    return any(done <= step for done in (*resumed.checkpoints, *resumed.series("loss")))


def compare(unbroken: Evidence, resumed: list[Evidence]) -> Check:
    """By the losses and the weights. A script that has neither is held to its last checkpoint, or else its output."""
    name, last, compared = "compare", resumed[-1], []
    before, after = (
        unbroken.series("loss"),
        {step: loss for each in resumed for step, loss in each.series("loss").items()},
    )
    for step in sorted(before.keys() & after.keys()):
        if before[step] != after[step]:
            detail = f"at step {step} the resumed run's loss is {after[step]}, and the unbroken run's {before[step]}"
            return Check(name, "failed", detail, _ADVICE)
        compared = ["losses"]
    pairs = [("weights", unbroken.weights, last.weights)] if unbroken.weights else []
    saves = {
        step: found for each in resumed for step, found in each.checkpoints.items() if step in unbroken.checkpoints
    }
    if saves and not pairs and not compared:
        pairs.append(("last checkpoint", unbroken.checkpoints[max(saves)], saves[max(saves)]))
    output = ("output", {key: sha for key, sha in unbroken.results.items() if key in last.results}, last.results)
    for what, expected, found in pairs or [output] * (not compared and bool(output[1])):
        if differing := _differing(expected, found):
            return Check(
                name, "failed", f"after a resume, {differing} in the {what} is not the unbroken run's", _ADVICE
            )
        compared.append(what)
    if not compared:
        return Check(name, "skipped", "the job leaves no loss, model, later checkpoint or output to compare")
    if not unbroken.weights and (differing := _differing(output[1], output[2])):
        detail = f"the {' and '.join(compared)} are equal, but {differing} is not"
        return Check(name, "warning", detail, f"That is as it should be for a log. Otherwise: {_ADVICE.lower()}")
    return Check(name, "passed", f"{' and '.join(compared)}: bit-identical to the unbroken run's")


def compare_on_accelerators(unbroken: Evidence, resumed: list[Evidence]) -> Check:
    """As `compare`, but a small difference is only a warning, since many kernels add in no fixed order."""
    exact = compare(unbroken, resumed)
    if exact.status != "failed":
        return exact
    before = unbroken.series("loss")
    for step, loss in (pair for each in resumed for pair in each.series("loss").items() if pair[0] in before):
        if None in (loss, before[step]) or not math.isclose(loss, before[step], rel_tol=_LOSS_TOLERANCE):
            detail = f"at step {step} the resumed run's loss is {loss}, and the unbroken run's {before[step]}"
            return Check(exact.name, "failed", detail, _ADVICE)
    remedy = (
        "That is usual on accelerators, whose kernels add in no fixed order. To see whether any state is lost, "
        "rehearse without --on-hosts: on processors the two runs must be bit-identical."
    )
    close = f"the losses agree within {_LOSS_TOLERANCE:.0%}, but " if before else ""
    return Check(exact.name, "warning", close + exact.detail, remedy)


def _differing(expected: dict[tuple[int, str], str], found: dict[tuple[int, str], str]) -> str | None:
    return next((key[1] for key, sha in sorted(expected.items()) if found.get(key) != sha), None)
