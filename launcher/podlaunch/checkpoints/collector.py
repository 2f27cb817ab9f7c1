"""Copies an attempt's checkpoints from the hosts to a folder store while training goes on."""

import time
from collections.abc import Sequence
from pathlib import Path

from podlaunch import progress
from podlaunch.checkpoints import result_folders
from podlaunch.checkpoints.next_step import SealedSteps, choose_step, is_whole
from podlaunch.errors import HostError
from podlaunch.progress import Event, Report
from podlaunch.ssh.remote import Remote, on_each
from podlaunch.ssh.transfer import download
from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder, manifest_of
from podlaunch_payload.helper.files import MismatchError
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.store.commits import Manifest, StepId

# Up to this, also collecting the step before the newest delays the newest too little to matter.
_QUICK_SECONDS = 5


class PartGoneError(HostError):
    """The host no longer has the part as it was sealed."""


def fetch_part(remote: Remote, part: Path, store: FolderStore, prefix: str, label: str, report: Report) -> None:
    """Copy one host's sealed part into the store. The manifest goes last, since it marks the part as complete."""
    try:
        (raw,), _ = remote.peek([(manifest_of(part), 0)], limit=-1)
        if not raw:
            raise MismatchError("it has no manifest")
        manifest = records.decode(Manifest, raw, f"{remote.label}: {manifest_of(part)}")
        target = store.path(commits.part_key(prefix, remote.worker))
        download(remote, part, manifest.files, target, label, report, durable=True)
    except (HostError, MismatchError, records.RecordError) as error:
        if isinstance(error, HostError) and error.cause not in ("mismatch", "ENOENT"):
            raise
        raise PartGoneError(f"{remote.label} no longer has {label} as it was sealed: {error}", "mismatch") from None
    store.write(commits.manifest_key(prefix, remote.worker), raw)


class Collector:
    """Commits one step at a time, the same on every host."""

    def __init__(
        self,
        store: FolderStore,
        results: Path,
        attempt: int,
        folders: list[AttemptFolder],
        keep: int,
        report: Report,
        may_skip: bool = True,
    ) -> None:
        """Set up the collector. Without `may_skip`, it takes every step in order, however far it falls behind."""
        self._may_skip = may_skip
        self._store = store
        self._results = results
        self._attempt = attempt
        self._folders = folders
        self._keep = keep
        self._report = report
        self._target: int | None = None
        self._skipped: set[int] = set()
        self._is_keeping_up = keep > 1
        self._newest_commit = max(commits.committed_steps(store, attempt), default=-1)

    def has_work(self, sealed: Sequence[SealedSteps]) -> bool:
        step = self._choose(sealed)
        return step is not None and (step != self._target or is_whole(sealed, step))

    def advance(self, hosts: list[Remote], sealed: Sequence[SealedSteps]) -> None:
        """Tell the hosts which step is next, and commit it if every host has it."""
        step = self._choose(sealed)
        if step is None:
            return
        # A host keeps the step that is named in its folder, however many it saves after that one.
        if step != self._target and not all(host.is_final for host in sealed):
            on_each(hosts, lambda remote: remote.write({str(self._folders[remote.worker].named_step): str(step)}))
        self._target = step
        if is_whole(sealed, step):
            self._commit(hosts, StepId(self._attempt, step))

    def prune(self) -> None:
        """Delete the checkpoints that are no longer kept, and update `checkpoints/` in the results."""
        commits.prune(self._store, self._keep)
        result_folders.publish_checkpoints(self._store, self._results)

    def _choose(self, sealed: Sequence[SealedSteps]) -> int | None:
        has_time = self._keep > 1 and all(host.has_succeeded for host in sealed)
        in_order = self._is_keeping_up or has_time or not self._may_skip
        return choose_step(sealed, self._newest_commit, self._target, self._skipped, in_order)

    def _commit(self, hosts: list[Remote], step: StepId) -> None:
        def fetch(remote: Remote) -> None:
            part = self._folders[remote.worker].sealed_step(step.step)
            fetch_part(remote, part, self._store, step.prefix, f"checkpoint {step.step}", self._report)

        result_folders.unpublish_checkpoint(self._results, step.step)  # an earlier attempt's save of this step
        began = time.monotonic()
        try:
            on_each(hosts, fetch)
        except PartGoneError as error:
            self._skipped.add(step.step)
            self._is_keeping_up = False
            self._report(Event("detail", f"checkpoint {step.step} is skipped: {error}"))
            return
        commit = commits.read_commit(self._store, step)
        if commit is None:
            raise OSError(f"{self._store.path(step.prefix)} was changed while it was being written")
        self._newest_commit = step.step
        self._is_keeping_up = self._keep > 1 and time.monotonic() - began < _QUICK_SECONDS
        self.prune()
        self._report(progress.committed(step.step, commit.size))
