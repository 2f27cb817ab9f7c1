"""Lets older libraries load the random state that they saved themselves.

Since torch 2.6, `torch.load` refuses numpy's arrays unless the caller allows them. Trainer does so only since 4.47, and
older releases of accelerate do not either.
"""

import contextlib
from typing import Any

import numpy
import torch


def allowing_numpy_arrays() -> contextlib.AbstractContextManager[Any]:
    """Let `torch.load` read numpy's random state."""
    serialization = torch.serialization
    if not hasattr(serialization, "safe_globals"):  # this torch loads anything
        return contextlib.nullcontext()
    keys = numpy.zeros(1, numpy.uint32)
    needed = (keys.__reduce__()[0], numpy.ndarray, numpy.dtype, type(keys.dtype))
    # The block's end takes them off the list again, so those that the script has allowed must not be among them.
    allowing: contextlib.AbstractContextManager[Any] = serialization.safe_globals(
        [name for name in needed if name not in serialization.get_safe_globals()]
    )
    return allowing
