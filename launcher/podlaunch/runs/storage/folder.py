"""Fills a store that is a folder: the controller itself carries each part over from its host."""

import contextlib
from collections.abc import Sequence

from podlaunch.checkpoints.collector import Collector
from podlaunch.checkpoints.next_step import SealedSteps
from podlaunch.checkpoints.parts import PartGoneError, fetch_part
from podlaunch.errors import LaunchError
from podlaunch.runs.controller.agents import Agents
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.record import Attempt, RunRecord
from podlaunch.runs.storage import download
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.agent.layout import manifest_of
from podlaunch_payload.helper import filesystem
from podlaunch_payload.store import commits


class FolderStorage:
    def __init__(self, run: RunRecord, job: Job, attempt: Attempt, agents: Agents) -> None:
        self._run, self._attempt, self._agents = run, attempt, agents
        keep, skips = job.checkpoints.keep, not run.header.is_rehearsal
        self._collector = Collector(run.mirror, run.results, attempt.number, agents.folders, keep, run.report, skips)

    def has_work(self, sights: Sequence[HostObservation]) -> bool:
        return not any(sight.unreachable for sight in sights) and self._collector.has_work(_shelves_of(sights))

    def advance(self, sights: Sequence[HostObservation]) -> None:
        self._collector.advance(self._agents.hosts, _shelves_of(sights))

    def is_ready(self, sights: Sequence[HostObservation], is_hurried: bool) -> bool:
        return True

    def finish(self, sights: Sequence[HostObservation], succeeded: bool) -> None:
        """From every host that answers."""
        run, agents = self._run, self._agents
        while self.has_work(sights):
            self.advance(sights)
        self._collector.tidy()
        prefix = commits.results_prefix(self._attempt.number)

        def fetch(remote: Remote) -> None:
            results = agents.folders[remote.worker].results
            if remote.call(filesystem.kind_of, path=str(manifest_of(results))):
                fetch_part(remote, results, run.mirror, prefix, "results", run.report)

        on_each([agents.hosts[sight.worker] for sight in sights if sight.status and sight.status.ended], fetch)
        for sight in sights:
            if sight.status and sight.status.ungathered:
                raise LaunchError(f"{agents.hosts[sight.worker].label}: {sight.status.ungathered}")
        if agents.mirror_error:
            raise agents.mirror_error
        if succeeded:
            self._collect_loose_steps(sights)

    def _collect_loose_steps(self, sights: Sequence[HostObservation]) -> None:
        """A job that succeeded may have saved on some hosts only, as when rank 0 alone writes `.done`."""
        shelves = _shelves_of(sights)
        for step in sorted({step for shelf in shelves for step in shelf.sealed}):
            if any(sight.status and step not in {*sight.status.saved, *sight.status.sealed} for sight in sights):
                self._collect_loose(step, shelves)
                download.warn_of_loose_step(self._run, step, sights)

    def _collect_loose(self, step: int, shelves: Sequence[SealedSteps]) -> None:
        run, prefix = self._run, commits.loose_prefix(self._attempt.number, step)

        def fetch(remote: Remote) -> None:
            if step in shelves[remote.worker].sealed and not commits.read_manifest(run.mirror, prefix, remote.worker):
                part = self._agents.folders[remote.worker].sealed_step(step)
                with contextlib.suppress(PartGoneError):  # the job wrote over it, and its folder is in the output
                    fetch_part(remote, part, run.mirror, prefix, f"checkpoint {step}", run.report)

        on_each(self._agents.hosts, fetch)


def _shelves_of(sights: Sequence[HostObservation]) -> list[SealedSteps]:
    return [SealedSteps.of(sight.status) if sight.status else SealedSteps([], sight.is_wiped) for sight in sights]
