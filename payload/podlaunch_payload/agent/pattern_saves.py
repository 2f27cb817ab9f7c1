"""Stages the saves that match the job's pattern as named saves, once they are known to be whole on every host.

The done file says that the rest of a save is whole. But a rank that dies while it writes that file closes it too, so
the done file itself counts only once the job has gone on from it. `_is_whole` and `_has_gone_on` have the signs.

One host, the *leader*, numbers the saves and announces them. If its done file covers all hosts, the others stage what
they had written by then, which may be nothing. Otherwise each host waits for its own done file.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podlaunch_payload.agent import changes, hardlinks, pattern_files, processes, save_paths
from podlaunch_payload.agent.hardlinks import Save
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.pattern_files import Marked, NotWholeError, Part, PatternFiles, Reads, Version, Versions
from podlaunch_payload.agent.patterns import RANK, Key, SavePattern
from podlaunch_payload.agent.protocol import Ending, MatchedSave, PatternNews
from podlaunch_payload.helper import files
from podlaunch_payload.store.stages import Named

FRAMEWORK = "checkpoints.pattern"
# Output this soon after a save may be the error that cut it short, and a rank that prints an error fails this soon.
SETTLE_SECONDS = 1.0
_SWEEP_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_PAUSE_FACTOR = 10  # the pause between sweeps is this many times as long as a sweep
_SURVEY_SECONDS = 5
_ELECTION_SECONDS = 5
_CLOCK_TICK_NS = 10_000_000  # the disk's clock may be this far behind
_ANNOUNCED = 4
_ENDED_TOO_SOON = (
    "the job ended before it had gone on from that save, which may be half written. If the script renames its `done` "
    "file into place, set `checkpoints.atomic: true`"
)

# Sends this host's news to the other hosts, and returns theirs by worker, with their times on this host's clock.
Exchange = Callable[[PatternNews], dict[int, PatternNews]]


@dataclass(frozen=True)
class JobView:
    """What the supervisor knows of the running job."""

    last_output: Callable[[], float]  # on the monotonic clock
    is_sound: Callable[[], bool]  # no rank of any host is known to have failed, and the job is not being ended
    clock: Callable[[], float] = time.monotonic


@dataclass
class _GoingOn:
    """What the job has shown since a save's files were closed. Times are on the job's clock."""

    closed_at: float = 0
    printed_at: float | None = None
    is_certain: bool = False


@dataclass
class _Copy:
    """A copy of this host's part of a save, which is not yet staged."""

    save: MatchedSave
    part: Part
    folder: Path
    marked: Marked | None = None  # None if the leader's done file marks it
    going_on: _GoingOn = field(default_factory=_GoingOn)
    late: Versions = field(default_factory=dict)  # files that were written after the done file
    is_whole: bool = False


class PatternSaves:
    """Watches for saves that match the pattern. Create this before the job starts, and after `put_back`."""

    def __init__(
        self, folder: AttemptFolder, pattern: SavePattern, worker: int, ranks: int, exchange: Exchange, job: JobView
    ) -> None:
        self._folder, self._pattern, self._worker, self._exchange, self._job = folder, pattern, worker, exchange, job
        self._files = PatternFiles(folder, pattern, ranks)
        # With {step}, the step of its next save shows that a script has started over.
        self._reads = None if pattern.has_step else Reads(folder)
        self._news = PatternNews(leader=None if pattern.covers_all_hosts else 0)
        self._peers: dict[int, PatternNews] = {}
        self._ending: Ending | None = None
        self._is_atomic = pattern.atomic
        self._has_empty_done: bool | None = None  # unknown until a save was whole
        self._copies: list[_Copy] = []
        self._last_sweep: set[frozenset[Version]] = set()
        self._handled: dict[frozenset[Version], Versions] = {}  # done files that were copied or passed over
        self._last_handled: frozenset[Version] = frozenset()
        self._followed = 0  # the serial of the leader's last save that this host has handled
        self._last_files: Versions = {}
        self._files_change = False
        self._staged: dict[int, Key] = {}
        self._step = hardlinks.resume_of(folder).step or 0
        self._misses: dict[object, str] = {}  # the warning for each save that was missed since the last staged one
        self._has_stood_down = self._has_own_done = False
        self._survey_at = 0.0
        self._lock = threading.Lock()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._keep_sweeping, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def job_ended(self, ending: Ending) -> None:
        """Decide on this host's last saves, and announce them. Call this once the job's processes have ended."""
        deadline = time.monotonic() + _ELECTION_SECONDS
        self.sweep(ending)
        while self._news.has_done and self._news.leader is None and time.monotonic() < deadline:
            time.sleep(_SWEEP_SECONDS)
            self.sweep()

    def finish(self) -> None:
        """Stage the other hosts' last saves, and warn of what was missed. Call this once they have announced those."""
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join()
        self.sweep()
        for copy in self._copies[:]:
            self._discard(copy)
        if self._reads:
            self._reads.close()
        if not self._has_stood_down:
            for message in list(self._misses.values())[-1:]:
                self._warn(message)
            with contextlib.suppress(OSError):
                self._survey(is_last=True)

    def sweep(self, ending: Ending | None = None) -> None:
        """Copy the new saves, and stage those that are whole. `ending` says that the job's processes have ended."""
        with self._lock:
            self._ending = self._ending or ending
            try:
                if not self._stands_down():
                    self._sweep()
            except OSError as error:
                self._warn(f"a save that matches `checkpoints.pattern` cannot be copied: {error.strerror or error}")

    def _sweep(self) -> None:
        self._files.look()
        marked = self._files.marked()
        self._tell(has_done=self._news.has_done or bool(marked), last_output=self._last_output())
        leader = self._elect()
        if leader is not None and self._pattern.covers_all_hosts and leader != self._worker:
            self._follow(self._peers.get(leader, PatternNews()).saves)
            self._warn_of_own_done(marked, leader)
        elif leader is not None:
            if marked and self._reads:
                self._warn_if_unread(self._reads)
            self._copy_marked(marked)
            self._settle(marked)
        if time.monotonic() > self._survey_at:
            self._survey_at = time.monotonic() + _SURVEY_SECONDS
            self._survey(is_last=False)

    def _elect(self) -> int | None:
        """Return the leader. Worker 0 chooses the first host that has a done file, since any host may be rank 0."""
        if self._news.leader is None and self._worker == 0:
            everyone = {0: self._news} | self._peers
            self._tell(leader=min((worker for worker, news in everyone.items() if news.has_done), default=None))
        elif self._news.leader is None:
            self._tell(leader=self._peers.get(0, PatternNews()).leader)
        return self._news.leader

    def _copy_marked(self, marked: list[Marked]) -> None:
        """Copy the newest save with a done file, and the one before it, which is needed if the newest is not whole."""
        new = [save for save in marked if self._is_new(save)]
        last_sweep, self._last_sweep = self._last_sweep, {save.versions for save in new}
        for save in new[-2:]:
            # After a pause between sweeps, any further write gives the file another time.
            if save is new[-1] and save.versions not in last_sweep and not self._ending:
                continue
            if processes.open_for_writing(save.done):
                self._doubt_atomic(save)
                continue
            if self._ending and not (_is_empty(save) or self._is_whole(save, marked)):  # a copy would only take time
                self._miss(save.versions, self._files.part(save.key, save.done), _ENDED_TOO_SOON)
                continue
            going_on = _GoingOn(self._job.clock())
            # A large save takes minutes to copy, and the job may go on from it and then end within that time.
            meanwhile = functools.partial(self._has_gone_on, going_on, save)
            if copied := self._copy(save.key, save.done, save.done_at, save.versions, meanwhile):
                # An earlier save must not be copied after this one, since it would then count as the newer.
                self._handled |= {each.versions: each.done for each in new if each.order <= save.order}
                self._last_handled = save.versions
                paths = [save_paths.stored_path(self._folder, path) for path in copied[0].paths]
                serial = 1 + max((own.serial for own in self._news.saves), default=0)
                matched = MatchedSave(serial, list(save.key), pattern_files.monotonic_at(save.done_at), paths)
                self._copies.append(_Copy(matched, *copied, save, going_on))
                self._announce(matched)

    def _is_new(self, save: Marked) -> bool:
        """Return whether a save is yet to be copied. One that is renamed is new only if it is still the newest."""
        if save.versions not in self._handled:
            return True
        return save.versions == self._last_handled and save.done != self._handled[save.versions]

    def _copy(
        self,
        key: Key,
        done: Versions | None,
        done_at: int,
        identity: object,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> tuple[Part, Path] | None:
        """Copy a save if its files are of one save. While that takes, keep the peers informed and call `meanwhile`."""
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                copying = thread.submit(self._files.copy, key, done, done_at)
                while concurrent.futures.wait([copying], _SWEEP_SECONDS).not_done:
                    self._tell(is_copying=True, last_output=self._last_output())
                    with contextlib.suppress(OSError):  # so that the watchdog does not end a host in its last copy
                        self._folder.hashed.touch()
                    meanwhile()
            part, copied = copying.result()
        except NotWholeError as error:
            self._miss(identity, self._files.part(key, done), str(error))
        except FileNotFoundError:  # the script rotated it away
            pass
        else:
            if part.paths or done is None:
                return part, copied
            files.remove(copied)
        finally:
            self._tell(is_copying=False)
        return None

    def _settle(self, marked: list[Marked]) -> None:
        """Stage this host's copies that are whole, and give up those that never will be known to be."""
        for copy in self._copies[:]:
            assert copy.marked
            # The save was renamed, or more ranks have written their files, so it is copied again.
            if any(other.done != copy.marked.done and other.versions >= copy.marked.versions for other in marked):
                self._discard(copy)
                continue
            try:
                copy.is_whole = copy.is_whole or self._judge(copy, copy.marked, marked)
            except NotWholeError as error:
                self._miss(copy.marked.versions, copy.part, str(error))
                self._discard(copy)
            if copy.is_whole:
                self._has_empty_done = self._has_empty_done is not False and _is_empty(copy.marked)
                if (step := self._step_of(copy)) is not None:
                    self._stage(copy, step)
        for copy in [copy for copy in self._copies if copy.is_whole][:-2]:
            self._miss(copy.save.serial, copy.part, "worker 0 has no save of that name")
            self._discard(copy)

    def _judge(self, copy: _Copy, save: Marked, marked: list[Marked]) -> bool:
        """Return True if a copy is whole, and False if it is too early to say. Otherwise raise NotWholeError."""
        if self._files.has_grown(save, copy.part, copy.folder):
            raise NotWholeError(f"the script opened {self._pattern.done} again and added to it")
        # At a fixed path, newer files may be the start of the next save. They are not if the job goes on from them.
        if (late := self._files.written_after(save)) != copy.late:
            copy.late, copy.going_on = late, _GoingOn(self._job.clock())
        is_whole = self._is_whole(save, marked) or self._has_gone_on(copy.going_on, save)
        if late and (is_whole or save.key):
            raise NotWholeError(self._files.too_late(min(late)))
        if not is_whole and self._ending:
            raise NotWholeError(_ENDED_TOO_SOON)
        return is_whole

    def _is_whole(self, save: Marked, marked: list[Marked]) -> bool:
        """Return whether the done files are whole by their kind, by the job's success, or by a later save."""
        ending = self._ending
        if self._is_atomic or (self._has_empty_done and _is_empty(save)) or (ending and ending.outcome == "succeeded"):
            return True
        # A later save counts unless it is one that the script made on its way out.
        later = [other for other in marked if other.versions.isdisjoint(save.versions) and other.order > save.order]
        if ending:
            return any(other.done_at < ending.time * 1e9 for other in later)
        return bool(later) and self._is_sound()

    def _has_gone_on(self, going_on: _GoingOn, save: Marked) -> bool:
        """Return whether the job has shown by running on that it did not close the done files by failing."""
        now = self._job.clock()  # before the check, so that the job was sound at this time
        last_output = max(news.last_output for news in [self._news, *self._peers.values()])
        if going_on.printed_at is None and last_output > going_on.closed_at + SETTLE_SECONDS:
            going_on.printed_at = now
        is_marker = _is_empty(save) and self._has_empty_done is None and not self._files.is_first_path(save)
        since = going_on.closed_at if is_marker else going_on.printed_at
        if not going_on.is_certain and since is not None and now > since + SETTLE_SECONDS:
            going_on.is_certain = self._is_sound()
        return going_on.is_certain

    def _is_sound(self) -> bool:
        return not self._ending and self._job.is_sound() and not processes.any_exiting()

    def _step_of(self, copy: _Copy) -> int | None:
        """Return the step under which a whole save is committed, or None while the leader has not numbered it."""
        if self._pattern.has_step:
            return int(copy.save.key[0])
        if self._news.leader == self._worker:
            return self._step + 1
        numbered = self._peers.get(0, PatternNews()).saves
        return next((save.step for save in numbered if save.key == copy.save.key and save.step is not None), None)

    def _follow(self, saves: list[MatchedSave]) -> None:
        """Copy this host's files for each save that the leader announces, and stage them once it has staged its own."""
        for save in saves:
            key = tuple(save.key)
            if save.serial > self._followed:
                self._followed = save.serial
                self._files.look()  # the last look may have been before the leader's done file was written
                done_at = pattern_files.disk_time_at(save.done_at) + _CLOCK_TICK_NS
                if copied := self._copy(key, None, done_at, save.serial):
                    self._copies.append(_Copy(save, *copied))
            copy = next((copy for copy in self._copies if copy.save.serial == save.serial), None)
            if copy and save.step is not None:
                if self._is_out_of_step(copy):
                    cause = f"this host's files were not whole when another wrote {self._pattern.done}"
                    self._miss(save.serial, copy.part, f"{cause}. See `checkpoints.done_covers`")
                    self._discard(copy)
                else:
                    self._stage(copy, save.step)
        for copy in [copy for copy in self._copies if copy.save.serial not in {save.serial for save in saves}]:
            self._discard(copy)

    def _is_out_of_step(self, copy: _Copy) -> bool:
        """Return whether this host had not finished its files when they were copied, or had begun to remove them."""
        key, own, before = tuple(copy.save.key), copy.part.files, self._last_files
        self._last_files = own or before
        if len(own) < len(before):
            return True
        if not own:  # a host that has files of any save writes some in each
            return any(self._files.part(other, None).files for other in self._files.new_saves())
        if key and key not in self._staged.values():
            return not self._files.part(key, None).files.keys() <= own.keys()
        self._files_change |= bool(before) and own != before
        return self._files_change and own == before

    def _stage(self, copy: _Copy, step: int) -> None:
        key, folder = tuple(copy.save.key), self._folder
        is_matched_by_name = self._peers and not (self._pattern.has_step or self._pattern.covers_all_hosts)
        if is_matched_by_name and key in self._staged.values():
            self._miss(copy.save.serial, copy.part, "its name was used before, so the hosts cannot tell the two apart")
        elif step > 0 and step not in self._staged:  # a script may well save once more at its last step
            own = [save_paths.stored_path(folder, path) for path in copy.part.paths]
            links = {
                save_paths.stored_path(folder, link): save_paths.stored_path(folder, target)
                for link, target in copy.part.links.items()
            }
            named = Named(FRAMEWORK, list(dict.fromkeys([*copy.save.paths, *own])), links)
            origin = dataclasses.replace(hardlinks.script_origin(folder), named=named)
            if hardlinks.publish(folder, Save(step, origin, "", {}), copy.folder):
                self._staged[step], self._step, self._misses = key, step, {}
                if copy.marked:
                    self._announce(dataclasses.replace(copy.save, step=step))
            elif copy.marked:
                self._warn(hardlinks.out_of_order_warning(folder, copy.part.paths[0]))
        self._discard(copy)

    def _discard(self, copy: _Copy) -> None:
        self._copies.remove(copy)
        files.remove(copy.folder)

    def _announce(self, save: MatchedSave) -> None:
        saves = {own.serial: own for own in [*self._news.saves, save]}
        self._tell(saves=sorted(saves.values(), key=lambda own: own.serial)[-_ANNOUNCED:])

    def _tell(self, **changed: Any) -> None:
        self._news = dataclasses.replace(self._news, **changed)
        self._peers = self._exchange(self._news)

    def _last_output(self) -> float:
        times = [self._job.last_output()]
        with contextlib.suppress(FileNotFoundError):
            times.append(pattern_files.monotonic_at(self._folder.metrics.stat().st_mtime_ns))
        return max(times)

    def _stands_down(self) -> bool:
        """Return whether the job stages checkpoints in another way. Two ways could mix their parts under one step."""
        if not self._has_stood_down and (
            self._folder.trainer_saving.exists() or set(hardlinks.saved_steps(self._folder)) - self._staged.keys()
        ):
            self._has_stood_down = True
            self._warn(
                "`checkpoints.pattern` is not used, because the job saves through transformers' Trainer or podlaunch's "
                "own functions, whose checkpoints are committed anyway. Remove the pattern."
            )
        return self._has_stood_down

    def _warn_if_unread(self, reads: Reads) -> None:
        if reads.are_none() and self._news.leader == self._worker:  # one rank may read it for all
            self._warn(
                f"the job saved again without having read checkpoint {self._step}, so it seems to have started over. "
                "Give the script's own resume flag under `checkpoints.resume_args`."
            )
        reads.close()
        self._reads = None

    def _warn_of_own_done(self, marked: list[Marked], leader: int) -> None:
        """Warn if this host writes a done file with content, although only the leader's is committed."""
        if not self._has_own_done and not all(map(_is_empty, marked)):
            self._has_own_done = True
            self._warn(
                f"this host also writes {self._pattern.done}, but with `done_covers: all_hosts` only worker {leader}'s "
                "is committed, and every host resumes from that one. If the hosts' files differ, put {step} in the "
                "saves' names and set `done_covers: own_host`."
            )

    def _doubt_atomic(self, save: Marked) -> None:
        if self._is_atomic and not _is_empty(save):
            self._is_atomic = False
            self._warn(
                f"`checkpoints.atomic` is not used, because the script writes {self._files.shown(min(save.done))} "
                "under that name and does not rename it. Remove the key."
            )

    def _miss(self, identity: object, part: Part, cause: str) -> None:
        """Note that a save was not staged. That may be chance, so only the second in a row gives a warning."""
        name = self._files.shown(part.paths[0]) if part.paths else "a save"
        is_second = len(self._misses) == 1 and identity not in self._misses
        self._misses[identity] = message = f"{name} was not committed, because {cause}."
        if is_second:
            self._warn(message)

    def _survey(self, is_last: bool) -> None:
        """Warn of a pattern or a done file that matches nothing."""
        pattern, ending = self._pattern, self._ending
        is_complete = is_last and ending is not None and ending.outcome == "succeeded"
        if self._staged and self._news.leader == self._worker:
            for place, path in enumerate(pattern.paths):
                if place not in self._files.written and not (RANK in path and self._peers):
                    self._warn(f"{path} in `checkpoints.pattern` matches nothing, so the checkpoints lack it.")
        if self._news.has_done:
            return
        saves, others = self._files.new_saves(), list(self._peers.values())
        self._tell(has_matched=self._news.has_matched or bool(saves))
        if most_saves := max((save.serial for news in others for save in news.saves), default=0):
            if not pattern.covers_all_hosts and (is_complete or most_saves > 2):
                self._warn(
                    f"no checkpoint can be committed, because worker {self._worker} never writes {pattern.done}. If "
                    "one host writes it for all, set `checkpoints.done_covers` to all_hosts."
                )
        elif any(news.has_done for news in others):
            return
        elif saves and (is_last or len(saves) > 2):
            first = self._files.shown(next(iter(saves.values())))
            each = " for every rank" if pattern.has_done_for_each_rank else ""
            self._warn(f"saves such as {first} are not committed, because they have no {pattern.done}{each}.")
        elif is_last and self._worker == 0 and not any(news.has_matched for news in [self._news, *others]):
            self._warn_of_no_match(is_complete)

    def _warn_of_no_match(self, has_succeeded: bool) -> None:
        sizes = changes.written_by_job(self._folder)
        for path, stamp in hardlinks.stamps_of(self._folder.output).items():
            sizes |= {f"{{output_dir}}/{path}": stamp[0]} if stamp else {}
        # A job that failed before it wrote anything, or that had little left to do, says nothing about its pattern.
        if (sizes or has_succeeded) and not hardlinks.resume_of(self._folder).step:
            largest = sorted(sizes, key=lambda path: -sizes[path])[:3]
            evidence = f"The largest files that it wrote are {', '.join(largest)}." if largest else "It wrote no files."
            self._warn(
                f"the job saved nothing that matches `checkpoints.pattern`, {self._pattern.paths[0]}. {evidence}"
            )

    def _keep_sweeping(self) -> None:
        pause = _SWEEP_SECONDS
        while not self._finishing.wait(pause):
            began = time.thread_time()
            self.sweep()
            pause = min(max(_SWEEP_SECONDS, _PAUSE_FACTOR * (time.thread_time() - began)), _LONGEST_PAUSE_SECONDS)

    def _warn(self, message: str) -> None:
        hardlinks.warn(self._folder, message)


def _is_empty(save: Marked) -> bool:
    return not any(version.size for version in save.versions)
