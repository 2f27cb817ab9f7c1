"""Reads YAML that users write into plain data, remembering the line of every key."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin

import pydantic
from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest

KeyPath = tuple[str | int, ...]
Model = TypeVar("Model", bound=pydantic.BaseModel)

_DEEPEST = 32
_MOST_NODES = 50_000
_MOST_WRITTEN = 10_000
_UNUSABLE_CHARACTER = re.compile("[\\0\\ud800-\\udfff]")
# Sections that may be written as their main value alone.
_SHORTHANDS: dict[KeyPath, str] = {("train", "data"): "path"}
_SYNTAX_ADVICE = (
    ("```", "Remove the Markdown fence."),
    ("\xa0", "This line or the one above has a no-break space, as pasted text often does. Retype it."),
    ("\t", "Indent with spaces, not tabs."),
    ("", "Check the indentation and the quotes."),
)
_STANDARD_TAG = "tag:yaml.org,2002:"


class Section(pydantic.BaseModel):
    """A part of a file that users write."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None or key not in cls.model_fields}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and bool not in _leaves(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("this is not a true-or-false setting")
        return value


def setting(description: str, default: Any = ...) -> Any:
    """A field whose description goes into the schema and the manual. Without a default it is required."""
    return pydantic.Field(default, description=description)


def matching(pattern: str, problem: str) -> pydantic.AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(problem)
        return value

    return pydantic.AfterValidator(check)


@dataclass
class Document:
    """`is_text` picks the keys whose values stay as typed: there `007` is not 7, nor `1.10` 1.1."""

    path: Path
    is_text: Callable[[KeyPath], bool] = lambda _: False
    data: dict[str, Any] = field(default_factory=dict)
    _places: dict[KeyPath, str] = field(default_factory=dict)
    _nodes: int = 0

    def load(self, source: str | None = None) -> "Document":
        """Reads the file, or `source` in its place."""
        data = self._parse(
            text.read_small(self.path) if source is None else source, (), lambda line: f"{self.path}:{line}"
        )
        if not isinstance(data, dict):
            found = "is empty" if data is None else "is not a set of `key: value` lines"
            raise InputError(f"{self.path} {found}. `launch init` writes an example.")
        self.data = data
        return self

    def override(self, assignment: str, model: type[pydantic.BaseModel]) -> None:
        """Apply `a.b=value`, as given to --set."""
        dotted, equals, value = assignment.partition("=")
        keys = tuple(dotted.strip().split("."))
        if not equals or not all(keys):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in train.args.learning_rate=1e-4.")
        section = self.data
        for depth, key in enumerate(keys[:-1], 1):
            if section.get(key) is None:
                section[key] = {}
                self._places[keys[:depth]] = "--set"
            if keys[:depth] in _SHORTHANDS and isinstance(section[key], str):
                section[key] = {_SHORTHANDS[keys[:depth]]: section[key]}
            section = section[key]
            if not isinstance(section, dict):
                parent = ".".join(keys[:depth])
                raise InputError(f"--set {dotted}: {parent} has no keys here. Set {parent} as a whole.")
        self._places = {path: place for path, place in self._places.items() if path[: len(keys)] != keys}
        self._places[keys] = "--set"
        as_typed = self.is_text(keys) and not _takes_collection(model, keys)
        section[keys[-1]] = value if as_typed else self._parse(value, keys, lambda _: "--set")

    def error(self, keys: KeyPath, problem: str) -> InputError:
        known = (keys[:depth] for depth in range(len(keys), 0, -1) if keys[:depth] in self._places)
        place = self._places.get(next(known, ()), str(self.path))
        return InputError(f"{place}: {_dotted(keys)}: {problem}" if keys else f"{place}: {problem}")

    def validate(self, model: type[Model], keys: KeyPath = ()) -> Model:
        section: Any = self.data
        for key in keys:
            section = section.get(key) or {}
        try:
            return model.model_validate(section)
        except pydantic.ValidationError as failure:
            # A misspelt key is also a missing one, and the spelling is the better thing to report.
            first = min(failure.errors(), key=lambda found: found["type"] != "extra_forbidden")
            where = _existing_path(section, first["loc"], keep_last=first["type"] == "missing")
            raise self.error(keys + where, _explain(model, first)) from None

    def _parse(self, source: str, keys: KeyPath, place: Callable[[int], str]) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                _refuse_if_endless(source, place)
                node = YAML(typ="safe", pure=True).compose(source)
        except RecursionError:
            raise InputError(f"{place(1)}: nested too deeply. Flatten it.") from None
        except MarkedYAMLError as error:
            line = error.problem_mark.line
            nearby = "".join(source.split("\n")[max(0, line - 1) : line + 1])
            advice = next(advice for sign, advice in _SYNTAX_ADVICE if sign in nearby)
            raise InputError(f"{place(line + 1)}: not valid YAML: {error.problem}. {advice}") from None
        except (YAMLError, AssertionError) as error:
            line = source.count("\n", 0, getattr(error, "position", 0)) + 1
            raise InputError(f"{place(line)}: not valid YAML: {str(error).splitlines()[0]}.") from None
        return None if node is None else self._convert(node, keys, place)

    def _convert(self, node: Any, keys: KeyPath, place: Callable[[int], str]) -> Any:
        here = place(node.start_mark.line + 1)
        self._nodes += 1 + len(node.value) // 100  # an alias can repeat a long text as well as a long list
        if len(keys) > _DEEPEST or self._nodes > _MOST_NODES:
            raise InputError(f"{here}: nested or repeated too deeply. Flatten it.")
        self._places.setdefault(keys, here if keys else str(self.path))
        if isinstance(node, MappingNode):
            return self._mapping(node, keys, place)
        if isinstance(node, SequenceNode):
            return [self._convert(item, (*keys, index), place) for index, item in enumerate(node.value)]
        kind = str(node.tag).removeprefix(_STANDARD_TAG)
        if kind.startswith(("!", "python/")):
            raise self.error(keys, f"YAML reads {kind} as a tag. Put the value in quotes.")
        if _UNUSABLE_CHARACTER.search(node.value):
            raise self.error(keys, "holds a NUL or half a character. Remove it.")
        if kind == "null" and (len(keys) <= 1 or not self.is_text(keys)):
            return None
        return node.value if self.is_text(keys) else _typed(kind, node.value)

    def _mapping(self, node: Any, keys: KeyPath, place: Callable[[int], str]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, here = key_node.value, place(key_node.start_mark.line + 1)
            if not isinstance(key, str):
                raise InputError(f"{here}: a key must be plain text. Put a value with braces in quotes.")
            if key == "<<":
                for base in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    inherited = self._convert(base, (*keys, key), place)
                    if not isinstance(inherited, dict):
                        raise InputError(f"{here}: `<<` takes a mapping.")
                    merged = self._mapping(base, keys, place) | merged
                continue
            if key in own:
                first = self._places[(*keys, key)]
                raise InputError(f"{here}: {_dotted((*keys, key))} is set twice, first at {first}. Keep one.")
            self._places[(*keys, key)] = here
            own[key] = self._convert(value_node, (*keys, key), place)
        return merged | own


def dump(fields: dict[str, Any]) -> str:
    writer, written = YAML(), io.StringIO()
    writer.width = 1 << 16
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(fields, written)
    return written.getvalue()


def _refuse_if_endless(source: str, place: Callable[[int], str]) -> None:
    """Composing takes in the whole file before anything can be checked, and a megabyte takes it half a minute."""
    depth = 0
    for count, event in enumerate(YAML(typ="safe", pure=True).parse(source)):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > _DEEPEST:
            raise InputError(f"{place(event.start_mark.line + 1)}: nested too deeply. Flatten it.")
        if count > _MOST_WRITTEN:
            raise InputError(
                f"{place(event.start_mark.line + 1)}: over {_MOST_WRITTEN:,} keys and values, too many for a settings "
                "file. Move long lists into a file of their own."
            )


def _typed(kind: str, value: str) -> Any:
    try:
        if kind == "int":
            return int(value, 0 if value.lstrip("+-")[:2] in ("0x", "0o", "0b") else 10)
        if kind == "float":
            return float(value)
    except ValueError:
        return value
    return value.lower() in ("true", "yes", "on", "y") if kind == "bool" else value


def _dotted(keys: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")


def _existing_path(data: Any, location: KeyPath, keep_last: bool) -> KeyPath:
    """pydantic's locations also name the members of unions, which the user never wrote."""
    path: list[str | int] = []
    for key in location:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and isinstance(key, int)):
            path.append(key)
            data = cast(Any, data)[key]
    return (*path, location[-1]) if keep_last else tuple(path)


def _leaves(annotation: Any) -> list[Any]:
    return [annotation, *(leaf for argument in get_args(annotation) for leaf in _leaves(argument))]


def _section_at(model: Any, location: KeyPath) -> Any:
    for key in location:
        if key in model.model_fields:
            leaves = _leaves(model.model_fields[key].annotation)
            model = next((leaf for leaf in leaves if hasattr(leaf, "model_fields")), model)
    return model


def _takes_collection(model: Any, keys: KeyPath) -> bool:
    parent = _section_at(model, keys[:-1])
    is_field = keys[-1] in parent.model_fields and (len(keys) == 1 or parent is not _section_at(model, keys[:-2]))
    return is_field and get_origin(parent.model_fields[keys[-1]].annotation) in (list, dict)


def _explain(model: Any, error: Any) -> str:
    kind, location, found = error["type"], error["loc"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key. {nearest(str(location[-1]), _section_at(model, location[:-1]).model_fields)}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "value_error":
        return f"{str(error['ctx']['error']).rstrip('.?')}{'?' if str(error['ctx']['error'])[-1] == '?' else '.'}"
    if kind == "literal_error":
        choices = [choice.strip("' ") for choice in error["ctx"]["expected"].replace(" or ", ",").split(",")]
        return f"{found!r:.80} is not a choice. {nearest(str(found), choices)}"
    wanted = error["msg"].removeprefix("Input should be ").partition(", unable")[0]
    if kind in ("model_type", "dict_type"):
        wanted = "a set of `key: value` lines"
    return f"expected {wanted}, found {found!r:.80}." if wanted != error["msg"] else f"{wanted}."
