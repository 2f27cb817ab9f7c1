"""Retries a call to the Hugging Face Hub after a temporary error.

The Hub's client retries only some of its requests, and for 23 seconds at most.
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")

# The seconds to wait before each retry. They add up to six minutes, to outlast the Hub's five-minute rate limit.
_PAUSES = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)


@dataclass(frozen=True)
class Retries:
    """How many times to retry if the Hub answers with a temporary error, and if it does not answer at all."""

    if_busy: int
    if_silent: int


# A check on the user's machine does not wait for a missing network.
FOR_A_CHECK = Retries(if_busy=3, if_silent=0)
FOR_A_DOWNLOAD = Retries(if_busy=len(_PAUSES), if_silent=5)


def is_unreachable(error: BaseException) -> bool:
    """Return whether the network or the Hub's servers caused the error, and not the request itself."""
    for cause in _causes(error):
        # Classes are matched by name, since releases of the Hub's client use different HTTP libraries.
        if _class_names(cause) & {"ConnectionError", "TimeoutError", "TransportError"}:
            return True
        if status := _status_of(cause):
            return _is_temporary(status)
    return False


def call(action: Callable[[], Result], retries: Retries) -> Result:
    """Call `action` with retries, and return its result. If the retries run out, raise its last error."""
    failures = 0
    while True:
        try:
            return action()
        except Exception as error:  # the Hub's client has no single error class for an unreachable Hub
            if not pause_after(error, failures, retries):
                raise
            failures += 1


def pause_after(error: Exception, earlier_failures: int, retries: Retries) -> bool:
    """Wait and return True if the error deserves another retry. Otherwise return False at once."""
    if not is_unreachable(error) or any("OfflineModeIsEnabled" in _class_names(cause) for cause in _causes(error)):
        return False
    status = next(filter(_is_temporary, map(_status_of, _causes(error))), None)
    if earlier_failures >= (retries.if_busy if status else retries.if_silent):
        return False
    problem, pause = f"answers {status}" if status else "does not answer", _PAUSES[earlier_failures]
    print(f"the Hub {problem}; trying again in {pause} s", file=sys.stderr, flush=True)
    time.sleep(pause)
    return True


def _is_temporary(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _status_of(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
