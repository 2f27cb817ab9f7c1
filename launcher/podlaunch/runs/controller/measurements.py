"""Records an ended run's real peak and speed beside its estimate, in its results and for later plans."""

import contextlib

from podlaunch.progress import Event
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage import logs
from podlaunch.sizing import history
from podlaunch.sizing.needs import gib
from podlaunch_payload import records

FILE = "sizing.json"


def record(run: RunRecord, definition: Definition, attempt: int) -> None:
    """Save and report what an attempt measured, if it measured anything."""
    measures = (history.measure(logs.stored_metrics(run, attempt, worker)) for worker in range(run.header.workers))
    if (measured := next(filter(None, measures), None)) is None:
        return
    comparison = history.EstimateAndActual(run.name, definition.estimate, measured)
    with contextlib.suppress(OSError):  # the run's outcome matters more
        records.save(run.results / FILE, comparison, durable=False)
        history.remember(run.header.run_id, comparison)
    figures = []
    if measured.peak_memory:
        planned = f" (planned: {gib(definition.estimate.peak_memory)})" if definition.estimate else ""
        figures.append(f"peak memory {gib(measured.peak_memory)} GiB{planned}")
    if measured.step_seconds:
        figures.append(f"{measured.step_seconds:.3g} s a step")
    if measured.tokens_per_second:
        figures.append(f"{measured.tokens_per_second:,.0f} tokens a second")
    run.report(Event("detail", ", ".join(figures)))
