"""Speeds up the import of the training libraries in podlaunch's own processes. A user's script is left alone."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector during imports, and keep it from scanning what they made.

    torch and transformers make many objects that live as long as the process. Scanning them again and again takes
    about a third of the time of importing them and exiting.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
