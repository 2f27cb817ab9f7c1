"""Measures the memory in use on this host's devices, for the run's status."""

import contextlib
import threading
import time

import psutil

from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import devices, facts

_EVERY_SECONDS = 5


class MemoryGauge:
    """Keeps `reading` at the used and total bytes of the fullest device. On CPUs it counts the job's own memory."""

    def __init__(self, folder: AttemptFolder, accelerator: str) -> None:
        self.reading: list[int] = []
        self._folder, self._accelerator = folder, accelerator

    def start(self) -> None:
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def _keep_reading(self) -> None:
        time.sleep(1)
        while True:
            with contextlib.suppress(OSError, ValueError):
                self.reading = self._read()
            time.sleep(_EVERY_SECONDS)

    def _read(self) -> list[int]:
        if self._accelerator == "gpu":
            return max(([gpu["used"], gpu["bytes"]] for gpu in devices.gpus()), default=[])
        if self._accelerator == "tpu":  # only the process that holds a chip can ask it
            used, total = map(int, self._folder.device_memory.read_text().split())
            return [used, total]
        resident = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        return [resident, facts.memory()]
