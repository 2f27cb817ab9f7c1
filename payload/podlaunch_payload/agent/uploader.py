"""`python -m podlaunch_payload.agent.uploader FOLDER`: takes this host's share of an attempt to the bucket.

A process apart from the agent, which reads only the attempt's folder: it needs no laptop, and can be started again.
"""

import contextlib
import dataclasses
import subprocess
import sys
import time
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import heartbeat, hostlock, step_upload, watchdog_note
from podlaunch_payload.agent.fetching import open_store
from podlaunch_payload.agent.layout import AttemptFolder, manifest_of
from podlaunch_payload.agent.protocol import HostAssignment, Phase, Status, Upload
from podlaunch_payload.helper import files, locks
from podlaunch_payload.store import commits
from podlaunch_payload.store.commits import Manifest

_TICK_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2
_RETRY_SECONDS = 3
_CHECK_SECONDS = 10
_FROZEN_SECONDS = 300
# A log is sent whole, and so the more rarely the longer it is.
_LOG_SECONDS, _LOG_BYTES_A_SECOND = 20, 100_000
# A last checkpoint goes ahead of the results, unless the other hosts are this slow to ask for it.
_RESULTS_WAIT_SECONDS = 2
_GIVE_UP_SECONDS = 6 * 3600


class Uploader:
    def __init__(self, folder: AttemptFolder, order: HostAssignment) -> None:
        assert order.store
        self._folder, self._order = folder, order
        self._store = open_store(order.store, folder)
        self._store.on_bytes = self._count
        self._steps = step_upload.HandIn(
            self._store, folder, order.attempt, order.worker, len(order.peers), skips=not order.keep_first
        )
        self._note = watchdog_note.Note(folder, order)
        self._upload, self._status = Upload(), Status()
        self._sent_bytes, self._pruned_at = 0, -1
        self._is_superseded = False
        self._silence = heartbeat.Silence(longest_gap=2 * _CHECK_SECONDS)
        self._log_sizes: dict[Path, int] = {}
        self._checked = self._logged = self._worked = self._published = time.monotonic()

    def run(self) -> None:
        self._publish()
        pause = _TICK_SECONDS
        while self._is_wanted():
            before = self._signs()
            try:
                self._publish(phase=self._round(), problem="")
            except Exception as error:  # whatever it is, the user has to hear of it
                self._publish(phase="sending", problem=str(error) or repr(error))
                time.sleep(_RETRY_SECONDS)
            if self._upload.phase == "sending":
                pause, self._worked = _TICK_SECONDS, time.monotonic()
            elif self._upload.phase == "waiting":
                pause = _TICK_SECONDS if self._nap(pause, before) else min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        files.remove(self._folder.loans)
        self._note.write(self._status, "done", self._has_made_something())

    def _is_wanted(self) -> bool:
        is_forsaken = self._status.ended and time.monotonic() - self._worked > _GIVE_UP_SECONDS
        is_through = self._upload.phase == "done" or is_forsaken or self._folder.collected.exists()
        return self._folder.order.exists() and not is_through

    def _signs(self) -> object:
        with contextlib.suppress(OSError, records.RecordError):
            return step_upload.sealed_steps(self._folder), records.load(Status, self._folder.status).ended
        return None

    def _nap(self, seconds: float, before: object) -> bool:
        """True if there is news on this host."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._is_wanted():
            time.sleep(_TICK_SECONDS)
            if self._signs() != before:
                return True
        return False

    def _round(self) -> Phase:
        was_ended, status = self._status.ended, records.load(Status, self._folder.status)
        self._status = status
        if status.ended and not was_ended:
            self._worked = time.monotonic()
            self._publish(phase="sending")
        self._look_after_agent()
        has_time = self._has_succeeded() and self._order.keep > 1
        phase = "done" if self._is_superseded and status.ended else self._steps.advance(status.ended, has_time)
        self._prune()
        self._send_logs()
        if not status.ended or phase == "sending":
            return phase
        if not self._upload.has_results and (
            phase == "done" or time.monotonic() - self._worked > _RESULTS_WAIT_SECONDS
        ):
            self._send_results()
        if phase == "done":
            self._send_loose_steps()
            self._store.write(commits.outcome_key(self._order.attempt, self._order.worker), records.encode(status))
        return phase

    def _look_after_agent(self) -> None:
        """Ends a job whose agent is dead or frozen, or whose run has gone on elsewhere."""
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        self._checked, status = time.monotonic(), self._status
        is_frozen = not status.ending and self._silence.seconds(heartbeat.read(self._folder)) > _FROZEN_SECONDS
        is_dead = not hostlock.is_held_for(self._order)
        if status.ungathered or (not status.ended and (is_frozen or is_dead or self._is_superseded)):
            subprocess.run([sys.executable, "-P", "-m", "podlaunch_payload.agent", "end", self._folder.root])
        self._is_superseded = self._store.read(commits.superseded_key(self._order.attempt)) is not None

    def _prune(self) -> None:
        """After a failure it is left to the controller, which may be choosing a step to resume from."""
        ending = self._status.ending
        is_due = self._order.worker == 0 and self._steps.committed > self._pruned_at
        if is_due and (not ending or ending.outcome == "succeeded"):
            self._publish()
            commits.prune(self._store, self._order.keep)
            self._pruned_at = self._steps.committed

    def _send_logs(self) -> None:
        seconds = max(_LOG_SECONDS, sum(self._log_sizes.values()) / _LOG_BYTES_A_SECOND)
        if not self._status.ended and time.monotonic() - self._logged < seconds:
            return
        for path, key_of in ((self._folder.log, commits.log_key), (self._folder.metrics, commits.metrics_key)):
            if path.is_file() and (size := path.stat().st_size) != self._log_sizes.get(path):
                self._store.put(key_of(self._order.attempt, self._order.worker), files.read_range(path, 0, size), size)
                self._log_sizes[path] = size
        self._logged = time.monotonic()

    def _send_results(self) -> None:
        if self._status.ungathered:
            raise OSError(self._status.ungathered)
        if self._folder.results.exists():  # else it was stopped before it started
            step_upload.send_part(self._store, self._folder.results, commits.results_prefix(self._order.attempt))
        self._publish(has_results=True)

    def _send_loose_steps(self) -> None:
        """A job that succeeded may have saved last on some hosts only."""
        for step in step_upload.sealed_steps(self._folder) if self._has_succeeded() else ():
            if step > self._steps.committed:
                with contextlib.suppress(files.MismatchError):
                    prefix = commits.loose_prefix(self._order.attempt, step)
                    step_upload.send_part(self._store, self._folder.sealed_step(step), prefix)

    def _has_succeeded(self) -> bool:
        return bool(self._status.ending and self._status.ending.outcome == "succeeded")

    def _has_made_something(self) -> bool:
        manifest = records.load_if_present(Manifest, manifest_of(self._folder.results))
        return bool(self._status.sealed or (manifest and not all(entry.is_folder for entry in manifest.files)))

    def _count(self, size: int) -> None:
        self._sent_bytes += size
        self._note.moved = time.time()
        if time.monotonic() - self._published > 1:
            self._publish(phase="sending", problem="")

    def _publish(self, **changes: object) -> None:
        committed = self._steps.committed if self._steps.committed >= 0 else None
        news = {"committed": committed, "sent_bytes": self._sent_bytes, **changes}
        self._upload, self._published = dataclasses.replace(self._upload, **news), time.monotonic()  # type: ignore[arg-type]
        files.write_if_room(self._folder.upload, records.encode(self._upload))
        if self._upload.phase != "done":
            self._note.write(self._status, self._upload.phase)


def main(folder: AttemptFolder) -> None:
    order = records.load(HostAssignment, folder.order)
    for _ in range(10):  # somebody who only asks whether the lock is held holds it for an instant
        if locks.acquire(folder.upload_lock, wait=False) is not None:
            Uploader(folder, order).run()
            return
        time.sleep(0.01)


if __name__ == "__main__":
    main(AttemptFolder(Path(sys.argv[1])))
