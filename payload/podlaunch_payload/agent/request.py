"""A rank's side of the last save before a stop. It needs no collective, and so suits any engine.

A rank writes its step and then looks for the hold. The agent sets the hold and then reads the steps. So no rank can be
past the step after the highest that was read, and that is the one at which all save.
"""

import os
import threading
import time

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.agent.sealing import read_number

_own = threading.local()  # two ranks may be threads of one process


def begin_stage() -> None:
    """Forget this rank's file. A later stage clears them, since earlier stages' ranks would look stuck."""
    if hasattr(_own, "file"):
        os.close(_own.file)
        del _own.file


def must_save(step: int, saves_anyway: bool = False) -> bool:
    """Call it on every rank at the end of the same steps. It is true once, on all of them, when the run is to end."""
    folder, now = own_attempt(), time.monotonic()
    if not folder or getattr(_own, "has_saved", False):
        return False
    if not hasattr(_own, "file"):
        folder.rank_steps.mkdir(exist_ok=True)
        _own.file = os.open(folder.rank_steps / str(threading.get_native_id()), os.O_WRONLY | os.O_CREAT, 0o600)
    # How long it may be silent before its next step ends, for all that is known.
    seconds = float("inf") if saves_anyway else now - getattr(_own, "last_call", -float("inf"))
    os.pwrite(_own.file, f"{step:20} {seconds:20.3f}".encode(), 0)
    _own.last_call = now
    if not folder.hold.exists():
        return False
    while (last_step := read_number(folder.last_step)) is None:
        time.sleep(0.01)
    _own.has_saved = 0 < last_step <= step
    return bool(_own.has_saved)
