"""Reads single values of a row: text, lists that are stored as text, and keys in any spelling."""

import ast
import functools
import math
import re
import warnings
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data.columns import fold
from podlaunch_payload.train.data.formats.base import Unreadable
from podlaunch_payload.train.data.formats.jsonfile import DECODER
from podlaunch_payload.train.data.unread_values import is_empty

# A lone surrogate, which is left when text is cut in the middle of an emoji.
_LONE_SURROGATE = re.compile("[\\ud800-\\udfff]")
CONTENT_KEYS = ("content", "value", "text", "parts")
TEXT_TYPES = ("text", "input_text", "output_text")


def take(rest: dict[Any, Any], keys_to_try: tuple[str, ...]) -> tuple[str, Any]:
    """Remove the first of `keys_to_try` that has a value, in any case. Return the key and value, or ("", None)."""
    if rest.get(keys_to_try[0]) is not None:  # the usual case, which needs no search
        return keys_to_try[0], rest.pop(keys_to_try[0])
    for key in _matching_keys(tuple(rest), keys_to_try):
        if rest.get(key) is not None:
            return key, rest.pop(key)
    return "", None


@functools.lru_cache(maxsize=256)
def _matching_keys(keys: tuple[Any, ...], keys_to_try: tuple[str, ...]) -> list[Any]:
    return [key for name in keys_to_try for key in keys if fold(str(key)) == name]


def take_kind(part: dict[Any, Any]) -> Any:
    """Remove a part's type and return it, or None. Gemini marks reasoning with a flag beside its text instead."""
    return "thought" if part.get("thought") is True else part.pop("type", None)


def first_filled_key(part: dict[Any, Any]) -> Any:
    """Return what a part without a type is. In Bedrock's and Gemini's parts, their one key says that."""
    return next((key for key, value in part.items() if not is_empty(value)), "text")


def describe_keys(keys: list[Any]) -> str:
    noun = "key" if len(keys) == 1 else "keys"
    return f"the {noun} {', '.join(map(str, keys)):.300}" if keys else "no keys"


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and _LONE_SURROGATE.search(value):
            raise InputError(
                f"{name}: holds half of an emoji or similar character, which no tokenizer takes. Remove it."
            )
        return value
    if isinstance(value, Unreadable):
        raise InputError(f"{name}: {value.problem}")
    if is_null(value):
        raise InputError(f"{name}: expected text, found nothing. Fill it in, or remove the row.")
    if type(value) in (int, float):
        return str(value)
    raise InputError(f"{name}: expected text, found {value!r:.60}. Write it as one string, or remove the row.")


def optional_text(value: Any, name: str) -> str:
    content = "" if is_null(value) else text(value, name)
    return content if content.strip() else ""


def decoded(value: Any, name: str) -> Any:
    """Return a list or an object that may be stored as text: as JSON or, from pandas, as Python.

    Text that is neither is returned as it is, for the caller to refuse.
    """
    if isinstance(value, list | dict):
        return value
    source = text(value, name).strip()
    for decode in (DECODER.decode, _python_literal):
        try:
            return decode(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return source


def _python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(source)
