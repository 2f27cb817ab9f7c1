"""How a run is doing, and how it went."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from podlaunch.errors import InputError
from podlaunch.runs import controller_process, record
from podlaunch.runs.results import reporting
from podlaunch.runs.results.overview import HostView, Observer, Overview

__all__ = ["HostView", "Overview", "overviews", "write_report"]


def overviews(name: str | None = None) -> Iterator[Overview]:
    """Each `next` gives the run as it is then. It neither waits nor ends."""
    controller_process.follow_move(run := record.find_run(name))
    return iter(Observer(run).look, None)


def write_report(names: Sequence[str] = (), to: str | Path | None = None) -> Path:
    """One run's goes into its results, and that of several beside the first one's."""
    found = [record.find_run(name) for name in ([names] if isinstance(names, str) else names)]
    runs = list({run.name: run for run in found or [record.find_run(None)]}.values())
    for run in runs:
        controller_process.follow_move(run)
    path = Path(to).expanduser() if to else (runs[0].results if len(runs) == 1 else runs[0].results.parent)
    if not to or path.is_dir():
        path /= reporting.FILE
    elif path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {path} exists, and is no HTML page. Choose another name.")
    reporting.write([reporting.story_of(run, controller_process.catch_up(run)) for run in runs], path)
    return path.absolute()
