"""Applies a function to a stream of items on all cores, and yields the results in order.

Each worker is a new Python, which runs this module. `multiprocessing` would either fork a rank that has threads and
devices, or run the main script of podlaunch's caller again. Items and results pass through files, and only their names
through pipes, so that neither side ever waits for the other to read.
"""

import collections
import contextlib
import logging
import os
import pickle
import select
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from podlaunch_payload.helper import facts, files

Item = TypeVar("Item")

# One process reads the items, and cannot keep more workers busy.
_MAX_WORKERS = 24
_BYTES_PER_WORKER = 10**9
_ITEMS_PER_WORKER = 3
# A worker takes seconds to start. One more is started each time that this process has done so many items itself.
_ITEMS_BEFORE_A_WORKER = 4


@dataclass
class _Task:
    item: Any
    path: Path
    is_done: bool = False
    result: Any = None


@dataclass
class _Worker:
    process: "subprocess.Popen[bytes]"
    is_ready: bool = False
    tasks: collections.deque[_Task] = field(default_factory=collections.deque)

    def fileno(self) -> int:
        assert self.process.stdout
        return self.process.stdout.fileno()


def spare_cores() -> int:
    """Return how many workers this machine has the cores and the memory for, beside this process."""
    return max(0, min(facts.cores() - 1, facts.memory() // _BYTES_PER_WORKER - 1, _MAX_WORKERS))


class Pool:
    """Up to `limit` workers, which are started as the work turns out to be long. `folder` is for their files.

    This process does an item itself whenever no worker is free, so short work waits for none.
    """

    def __init__(self, function: Callable[[Any], Any], folder: Path, limit: int) -> None:
        self._function, self._folder, self._limit = function, folder, limit
        self._workers: list[_Worker] = []
        self._started = self._done_here = 0
        self.done_by_workers = 0

    def __enter__(self) -> "Pool":
        self._folder.mkdir()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in list(self._workers):
            self._end(worker)
        files.remove(self._folder)

    def start(self, count: int) -> None:
        """Start more workers, as far as the limit allows."""
        count = min(count, self._limit - self._started)
        if count > 0 and not self._started:
            try:
                function = pickle.dumps(self._function)
            except Exception as error:  # an object's own code decides how it is pickled
                self._limit = 0
                logging.getLogger(__name__).warning("tokenizing on one core, since workers cannot start: %s", error)
                return
            (self._folder / "function").write_bytes(function)
        # A job's PYTHONPATH has the start-up hook for ranks. It does nothing without LAUNCH_ENVIRONMENT.
        env = {name: value for name, value in os.environ.items() if name != "LAUNCH_ENVIRONMENT"}
        env |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TOKENIZERS_PARALLELISM": "false"}
        env |= {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
        for _ in range(count):
            self._started += 1
            with (self._folder / "errors").open("ab") as errors:
                # In a group of its own, a worker does not get the terminal's Ctrl-C. It ends when its input does.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(self._folder)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                    env=env,
                    process_group=0,
                )
            self._workers.append(_Worker(process))

    def map(self, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Yield each item with its result. Only a few items for each worker are held at a time."""
        waiting: collections.deque[_Task] = collections.deque()
        for number, item in enumerate(items):
            waiting.append(task := _Task(item, self._folder / str(number)))
            self._collect(wait=False)
            self._assign(task)
            yield from self._finished(waiting, keep=4 * _ITEMS_PER_WORKER * len(self._workers))
        yield from self._finished(waiting, keep=0)

    def _finished(self, waiting: collections.deque[_Task], keep: int) -> Iterator[tuple[Any, Any]]:
        """Yield the first tasks that are done, and wait for more until at most `keep` are left."""
        while waiting and (waiting[0].is_done or len(waiting) > keep):
            while not waiting[0].is_done:
                self._collect(wait=True)
            task = waiting.popleft()
            yield task.item, task.result

    def _assign(self, task: _Task) -> None:
        free = [worker for worker in self._workers if worker.is_ready and len(worker.tasks) < _ITEMS_PER_WORKER]
        if worker := min(free, key=lambda worker: len(worker.tasks), default=None):
            assert worker.process.stdin
            task.path.write_bytes(pickle.dumps(task.item))
            worker.tasks.append(task)
            with contextlib.suppress(BrokenPipeError):  # `_collect` finds that it has died
                worker.process.stdin.write(f"{task.path.name}\n".encode())
            return
        self._done_here += 1
        if self._done_here % _ITEMS_BEFORE_A_WORKER == 0:
            self.start(1)
        self._do_here(task)

    def _do_here(self, task: _Task) -> None:
        task.result, task.is_done = self._function(task.item), True

    def _collect(self, wait: bool) -> None:
        """Take the results that are ready. A worker writes a byte when it has started, and one for each result."""
        poll, by_descriptor = select.poll(), {worker.fileno(): worker for worker in self._workers}
        for descriptor in by_descriptor:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(None if wait else 0):
            worker, signals = by_descriptor[descriptor], os.read(descriptor, _ITEMS_PER_WORKER + 1)
            if not signals:
                self._take_over(worker)
            for _ in signals:
                if worker.is_ready:
                    task = worker.tasks.popleft()
                    task.result, task.is_done = pickle.loads(task.path.read_bytes()), True
                    task.path.unlink()
                    self.done_by_workers += 1
                worker.is_ready = True

    def _take_over(self, worker: _Worker) -> None:
        """Do the tasks of a worker that has died, and start no more. It may have been killed for lack of memory."""
        self._end(worker)
        for task in worker.tasks:
            self._do_here(task)
        if self._limit:
            self._limit = 0
            errors = (self._folder / "errors").read_text(errors="replace").strip()
            reason = errors.rpartition("\n")[2] or f"exit code {worker.process.returncode}"
            logging.getLogger(__name__).warning("tokenizing on fewer cores, since a worker ended: %s", reason)

    def _end(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        with worker.process as process:
            process.kill()


def _serve(folder: Path) -> None:
    signals = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints must not pass for a signal
    # transformers imports torch if it finds it, which takes seconds and which tokenizing does not need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    function = pickle.loads((folder / "function").read_bytes())
    os.write(signals, b".")
    for line in sys.stdin:
        path = folder / line.strip()
        path.write_bytes(pickle.dumps(function(pickle.loads(path.read_bytes()))))
        os.write(signals, b".")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
