"""Dataclasses as versioned JSON files. Written by hand because hosts' agents have no pydantic."""

import dataclasses
import functools
import json
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from podlaunch_payload.errors import InputError
from podlaunch_payload.helper.files import write_atomically

FORMAT = 1

T = TypeVar("T")


class RecordError(InputError):
    """A stored record cannot be read."""


class NewerRecordError(RecordError):
    """A stored record is whole, but from a later release."""


def encode(record: Any) -> bytes:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)}).encode() + b"\n"


def decode(kind: type[T], raw: bytes, origin: object) -> T:
    try:
        fields = json.loads(raw)
        if fields["format"] > FORMAT:
            raise NewerRecordError(
                f"{origin} has format {fields['format']}, and this podlaunch reads up to {FORMAT}. Upgrade podlaunch."
            )
        return build(kind, fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RecordError(f"{origin} is damaged ({error}). Restore it from a copy, or remove it.") from error


def save(path: Path, record: Any, durable: bool = True) -> None:
    write_atomically(path, encode(record), durable=durable)


def load(kind: type[T], path: Path) -> T:
    return decode(kind, path.read_bytes(), path)


def load_if_present(kind: type[T], path: Path) -> T | None:
    try:
        return load(kind, path)
    except FileNotFoundError:
        return None


def build(kind: type[T], fields: Any) -> T:
    """Make a dataclass from plain data. Unknown keys are skipped, so that a format may gain fields."""
    return typing.cast(T, _convert(kind, fields))


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(arguments[0], value)
    if origin in (list, tuple):
        return origin(_convert(arguments[0], item) for item in value)
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        known = _field_types(kind)
        return kind(**{key: _convert(known[key], item) for key, item in value.items() if key in known})
    return value
