"""Tries a call to the Hugging Face Hub again after an error that passes.

The Hub's client retries only some of its requests, and for 23 seconds at most.
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")

# Six minutes in all, since the Hub counts requests towards its rate limit in windows of five.
_PAUSES = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)


@dataclass(frozen=True)
class Retries:
    """How often to try again after the Hub answers with an error, and after it does not answer."""

    if_busy: int
    if_silent: int


# A laptop without a network is to get on at once with what it has.
FOR_A_CHECK = Retries(if_busy=3, if_silent=0)
FOR_A_DOWNLOAD = Retries(if_busy=len(_PAUSES), if_silent=5)


def is_unreachable(error: BaseException) -> bool:
    """Whether the error lies with the network or the Hub's servers, and not with what was asked for."""
    for cause in _causes(error):
        # By name, since each release of the client has its own HTTP library.
        if _class_names(cause) & {"ConnectionError", "TimeoutError", "TransportError"}:
            return True
        if status := _status_of(cause):
            return _may_pass(status)
    return False


def call(action: Callable[[], Result], retries: Retries) -> Result:
    """Returns what the action returns, or raises its last error."""
    failures = 0
    while True:
        try:
            return action()
        except Exception as error:  # the Hub's client has no one error for being out of reach
            if not pause_after(error, failures, retries):
                raise
            failures += 1


def pause_after(error: Exception, earlier_failures: int, retries: Retries) -> bool:
    """Waits and returns True if another try is due."""
    if not is_unreachable(error) or any("OfflineModeIsEnabled" in _class_names(each) for each in _causes(error)):
        return False
    status = next(filter(_may_pass, map(_status_of, _causes(error))), None)
    if earlier_failures >= (retries.if_busy if status else retries.if_silent):
        return False
    what, pause = f"answers {status}" if status else "does not answer", _PAUSES[earlier_failures]
    print(f"the Hub {what}; trying again in {pause} s", file=sys.stderr, flush=True)
    time.sleep(pause)
    return True


def _may_pass(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _status_of(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
