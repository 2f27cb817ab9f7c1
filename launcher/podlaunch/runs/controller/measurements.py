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


def settle(run: RunRecord, stored: Definition, attempt: int) -> None:
    measures = (history.measure(logs.stored_metrics(run, attempt, worker)) for worker in range(run.header.workers))
    if (measured := next(filter(None, measures), None)) is None:
        return
    account = history.EstimateAndActual(run.name, stored.estimate, measured)
    with contextlib.suppress(OSError):  # the run's outcome matters more
        records.save(run.results / FILE, account, durable=False)
        history.remember(run.header.run_id, account)
    planned = f" (planned: {gib(stored.estimate.peak_memory)})" if stored.estimate else ""
    figures = [
        measured.peak_memory and f"peak memory {gib(measured.peak_memory)} GiB{planned}",
        measured.step_seconds and f"{measured.step_seconds:.3g} s a step",
        measured.tokens_per_second and f"{measured.tokens_per_second:,.0f} tokens a second",
    ]
    run.report(Event("detail", ", ".join(str(figure) for figure in figures if figure)))
