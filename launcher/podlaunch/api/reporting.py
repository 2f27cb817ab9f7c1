"""Shows how a live run is doing, and writes the report of a run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from podlaunch.errors import InputError
from podlaunch.runs import controller_process, record
from podlaunch.runs.results import reporting
from podlaunch.runs.results.overview import HostView, Observer, Overview

__all__ = ["HostView", "Overview", "overviews", "write_report"]


def overviews(name: str | None = None) -> Iterator[Overview]:
    """Return an endless iterator that gives the run's current state at each `next`, without waiting.

    `name` is the run's name, or None for the latest run.
    """
    run = record.find_run(name)
    controller_process.follow_move(run)
    return iter(Observer(run).overview, None)


def write_report(names: Sequence[str] = (), to: str | Path | None = None) -> Path:
    """Write an HTML report of one or more runs, and return its path.

    Args:
        names: The runs' names. Without any, the latest run.
        to: A file or a folder. The default is the run's results folder, or for several runs the folder that holds the
            first run's results.
    """
    named = [record.find_run(name) for name in ([names] if isinstance(names, str) else names)]
    runs = list({run.name: run for run in named or [record.find_run(None)]}.values())
    for run in runs:
        controller_process.follow_move(run)
    default_folder = runs[0].results if len(runs) == 1 else runs[0].results.parent
    path = Path(to).expanduser() if to else default_folder
    if not to or path.is_dir():
        path /= reporting.FILE
    elif path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {path} exists, and is not an HTML page. Choose another name.")
    reporting.write([reporting.report_of(run, controller_process.catch_up(run)) for run in runs], path)
    return path.absolute()
