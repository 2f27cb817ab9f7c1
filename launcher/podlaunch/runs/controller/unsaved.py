"""Warns that a restart would lose a job's work, or has lost it, because the job has saved no checkpoint."""

import contextlib
import glob
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from podlaunch import daemons
from podlaunch.checkpoints import lookalikes
from podlaunch.checkpoints.lookalikes import Lookalike
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import duration_text
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.record import Progress, RunRecord
from podlaunch.runs.results import collected
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import CallOptions, Remote, on_each
from podlaunch_payload.helper import lookalikes as on_host

# The hosts are searched this many times within the waiting time, which by default is every 30 seconds.
_SEARCHES = 60
_SEARCH_SECONDS = 20  # a search that takes longer, as on a slow network disk, is given up


@dataclass(frozen=True)
class Finding:
    kind: Literal["files", "nothing"]
    message: str


class Evidence:
    """Decides from successive searches of the hosts when to warn. It reads no clock."""

    def __init__(self, job: Job, hosts: int, patience: float) -> None:
        self._job, self._hosts, self._patience = job, hosts, patience
        self._before: list[Lookalike] = []

    def add(self, saves: list[Lookalike], seconds: float) -> Finding | None:
        """Take the result of a search that was made after `seconds` without a checkpoint."""
        finished, before, self._before = lookalikes.finished(self._before, saves), self._before, saves
        # A save that the job's pattern names is staged once the job has gone on from it, which may take long to show.
        finished = [save for save in finished if not save.is_named_by(self._job.checkpoints.pattern)]
        loss = "so a restart would begin at step 0"
        if finished:
            problem = f"the job has saved nothing that podlaunch recognises, {loss}"
            return Finding("files", f"{problem}. {_advice(self._job, finished, self._hosts)}")
        is_saving = any(save.is_named_as_a_save and save not in before for save in saves)
        if seconds < self._patience or is_saving:
            return None
        problem = f"after {duration_text(seconds)}, the job has saved no checkpoint that podlaunch recognises, {loss}"
        return Finding("nothing", f"{problem}. {_advice(self._job, saves, self._hosts)}")


class UnsavedWatch:
    """Searches the hosts of a job that may be restarted, until the job has shown that it saves checkpoints."""

    def __init__(
        self, run: RunRecord, job: Job, progress: Progress, may_restart: bool, connect: Callable[[], list[Remote]]
    ) -> None:
        self._run, self._job, self._attempt, self._connect = run, job, progress.attempt, connect
        self._warned = {kind for attempt in progress.attempts for kind in attempt.unsaved_warnings}
        has_saved = any(attempt.has_committed for attempt in progress.attempts)
        self._is_on = may_restart and not (has_saved or run.header.is_rehearsal or "files" in self._warned)
        patience = daemons.unsaved_seconds()
        self._evidence, self._interval = Evidence(job, run.header.workers, patience), patience / _SEARCHES
        self._began, self._due = math.inf, -math.inf
        self._thread = ThreadPoolExecutor(1)
        self._searching: Future[list[Lookalike] | None] | None = None

    def update(self, observations: Sequence[HostObservation]) -> None:
        """Start a search if one is due, and warn if the last one calls for it. This never waits for a host."""
        statuses = [host.status for host in observations if host.status and host.status.started]
        self._is_on &= not any(status.saved for status in statuses)
        is_running = len(statuses) == len(observations) and not any(status.ending for status in statuses)
        # The built-in trainer may tokenize for long, and shows only at its first step whether it will save.
        if not (self._is_on and is_running) or (self._job.train and not any(status.step > 1 for status in statuses)):
            return
        now = time.monotonic()
        self._began = min(self._began, now - max(status.seconds for status in statuses))
        if self._searching and self._searching.done():
            searching, self._searching, self._due = self._searching, None, now + self._interval
            with contextlib.suppress(
                LaunchError, InputError, OSError
            ):  # the observations report a host that is in trouble
                self._judge(searching.result(), now - self._began)
        elif not self._searching and now >= self._due:
            self._searching = self._thread.submit(lambda: search(self._run, self._attempt.number, self._connect()))

    def _judge(self, saves: list[Lookalike] | None, seconds: float) -> None:
        if saves is None:
            return
        if (finding := self._evidence.add(saves, seconds)) and finding.kind not in self._warned:
            self._warned.add(finding.kind)
            self._is_on = finding.kind != "files"
            self._attempt.unsaved_warnings = [*self._attempt.unsaved_warnings, finding.kind]
            collected.warn(self._run, self._attempt, finding.message)


def warn_if_starting_over(run: RunRecord, job: Job, progress: Progress, hosts: list[Remote]) -> None:
    """Warn if the prepared attempt is a restart that has no checkpoint to go on from."""
    attempt, ran = progress.attempt, [earlier for earlier in progress.attempts[:-1] if earlier.started]
    if not (ran and attempt.restarts) or attempt.resumed_step is not None:
        return
    lost = f", and trains {ran[-1].step:,} steps again" if ran[-1].step > 1 else ""
    message = f"attempt {attempt.number} begins at step 0{lost}, since the run has no checkpoint."
    with contextlib.suppress(LaunchError):  # hosts that were replaced do not have the earlier attempt's folder
        if saves := search(run, ran[-1].number, hosts):
            message += f" {_advice(job, saves, len(hosts))}"
    collected.warn(run, attempt, message)


def search(run: RunRecord, attempt: int, hosts: list[Remote]) -> list[Lookalike] | None:
    """Return what looks like the attempt's checkpoints. Return None if the job saves in a way that podlaunch knows."""

    def search_host(remote: Remote) -> on_host.Search:
        folder, folders = run.folder_on(remote, attempt), remote.host.folders
        return remote.call_with(
            CallOptions(within=_SEARCH_SECONDS),
            on_host.search,
            roots={"": str(folder.code), "{output_dir}": str(folder.output), lookalikes.SCRATCH: str(folders.scratch)},
            skipped=[str(folders.root), str(folders.cache), str(folders.scratch / "cache")],
            since=str(folder.order),
            # A job that can make a last save, as a Trainer can, has a first save that is only not due yet.
            signs=[
                *(glob.escape(str(path)) for path in (folder.rank_steps, folder.trainer_saving)),
                f"{glob.escape(str(folder.drafts))}/step-*",
            ],
        )

    searches = on_each(hosts, search_host)
    if any(found["has_signs"] for found in searches):
        return None
    return lookalikes.group(file for found in searches for file in found["files"])


def _advice(job: Job, saves: list[Lookalike], hosts: int) -> str:
    if job.train:
        return "Set train.args.save_strategy to `steps` or `epoch`."
    return lookalikes.advice(saves, job.checkpoints.pattern, hosts)
