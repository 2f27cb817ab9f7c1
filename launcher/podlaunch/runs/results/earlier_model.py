"""Keeps `model/` in step with the run: it holds the last attempt's model, and only if that attempt succeeded."""

from pathlib import Path

from podlaunch.runs.record import Progress, RunRecord
from podlaunch_payload.helper import files
from podlaunch_payload.store import commits


def set_aside(run: RunRecord, progress: Progress) -> Path | None:
    """Rename an earlier attempt's `model/` to `model-attempt-N/`, and its answers likewise. Return the new path."""
    succeeded = [past for past in progress.attempts if past.succeeded]
    with_model = [past for past in succeeded if commits.has_model(run.mirror, past.number, run.header.workers)]
    with_model = with_model or succeeded
    model = run.results / "model"
    if not with_model or with_model[-1] is progress.attempt or not model.is_dir():
        return None
    number = with_model[-1].number
    files.remove(target := run.results / f"model-attempt-{number}")
    model.rename(target)
    if run.answers.exists():
        run.answers.replace(run.results / f"answers-attempt-{number}.jsonl")
    return target
