"""The launcher's errors, and their exit codes. Each message names the cause and the next step."""

from podlaunch_payload.errors import Code, InputError, PodlaunchError, StoreError, closest, nearest

__all__ = [
    "Code",
    "HostError",
    "InputError",
    "LaunchError",
    "PodlaunchError",
    "RefusedError",
    "StoreError",
    "UnreachableError",
    "closest",
    "exit_code_of",
    "nearest",
]


class LaunchError(PodlaunchError):
    """The work was tried and failed."""


class RefusedError(InputError):
    """The request is well formed, but carrying it out now would do harm."""


class UnreachableError(LaunchError):
    """A host did not answer. That does not mean that it is dead."""


class HostError(LaunchError):
    """A host answered that it could not do something. `cause` is an errno's name, or "mismatch"."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def exit_code_of(error: BaseException) -> int:
    """Return the exit code for an error: 2 for bad input, 3 for a host or bucket that is out of reach, else 1."""
    if isinstance(error, InputError):
        return 2
    if isinstance(error, UnreachableError | StoreError):
        return 3
    return 1
