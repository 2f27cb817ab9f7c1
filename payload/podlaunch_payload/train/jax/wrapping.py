"""Replaces a library's functions by ones that call them."""

import functools
from collections.abc import Callable
from typing import Any

# A class or module, the name of its function, and a replacement that gets the original as its first argument.
Wrapper = tuple[Any, str, Callable[..., Any]]


def wrap(*wrappers: Wrapper) -> None:
    """Replace all the functions, or none of them if one is missing."""
    replacements = [(owner, name, _calling(wrapper, getattr(owner, name))) for owner, name, wrapper in wrappers]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def _calling(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
