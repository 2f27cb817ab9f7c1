"""Reads YAML that users write into plain data, and remembers the line of every key.

ruamel.yaml parses the file into nodes, and pydantic validates the data. The step between the two is here, because
ruamel.yaml's own constructor cannot keep chosen values as text, and puts no limit on what aliases expand to.
"""

import copy
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast, get_args, get_origin

import pydantic
from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest

KeyPath = tuple[str | int, ...]
Model = TypeVar("Model", bound=pydantic.BaseModel)

_MAX_DEPTH = 32
_MAX_NODES = 50_000  # with aliases expanded
_MAX_EVENTS = 10_000  # keys and values as they are written
_UNUSABLE_CHARACTER = re.compile("[\\0\\ud800-\\udfff]")
# Sections that may be written as their main value alone, or as a list of such sections.
_SHORTHANDS: dict[KeyPath, str] = {("train", "data"): "path"}
# The first entry whose text occurs near a syntax error gives the advice.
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
    def _reject_misplaced_bool(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        # pydantic would otherwise accept `true` as the number 1.
        if isinstance(value, bool) and bool not in _types_in(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("this is not a true-or-false setting")
        return value


class StoredSection(Section):
    """A section that is stored with a run.

    The keys that the first release lacks are left out while they have their default, so that it can still read the run.
    """

    later_keys: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_serializer(mode="wrap")
    def _omit_later_keys(self, serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        defaults = {name: type(self).model_fields[name].default for name in self.later_keys}
        unused = {name for name, default in defaults.items() if getattr(self, name) == default}
        return {name: value for name, value in serialize(self).items() if name not in unused}


def setting(description: str, default: Any = ...) -> Any:
    """Return a field whose description goes into the schema and the manual. Without a default it is required."""
    return pydantic.Field(default, description=description)


# For a list, lets a single text stand for a list of one.
ONE_OR_LIST = pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def matching(pattern: str, problem: str) -> pydantic.AfterValidator:
    """Return a validator that reports `problem` unless the whole value matches `pattern`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(problem)
        return value

    return pydantic.AfterValidator(check)


@dataclass
class Document:
    """The data of a YAML file, with the location of each key for error messages.

    `is_text` selects the keys whose values stay as they were typed: there `007` is not 7, and `1.10` is not 1.1.
    """

    path: Path
    is_text: Callable[[KeyPath], bool] = lambda _: False
    data: dict[str, Any] = field(default_factory=dict)
    _locations: dict[KeyPath, str] = field(default_factory=dict)
    _nodes: int = 0

    def load(self, source: str | None = None) -> "Document":
        """Read the file, or `source` in its place, and return this document."""
        data = self._parse(
            text.read_small(self.path) if source is None else source, (), lambda line: f"{self.path}:{line}"
        )
        if not isinstance(data, dict):
            problem = "is empty" if data is None else "is not a set of `key: value` lines"
            raise InputError(f"{self.path} {problem}. `launch init` writes an example.")
        self.data = data
        return self

    def override(self, assignment: str, model: type[pydantic.BaseModel]) -> None:
        """Apply `a.b=value`, as given to --set. A number selects an item of a list, as in `train.data.0.limit`."""
        dotted, value = self.read_assignment(assignment, model)
        keys = tuple(dotted.split("."))
        self._assign(self.data, (keys[0],), keys[1:], value, dotted)

    def read_assignment(self, assignment: str, model: type[pydantic.BaseModel]) -> tuple[str, Any]:
        """Return the dotted key and the value of `a.b=value`."""
        dotted, equals, value = assignment.partition("=")
        dotted = re.sub(r"\[(\d+)\]", r".\1", dotted.strip())  # errors write `a[0].b`
        keys = tuple(dotted.split("."))
        if not equals or not all(keys):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in train.args.learning_rate=1e-4.")
        names = (*(key for key in keys[:-1] if not key.isdecimal()), keys[-1])
        as_typed = self.is_text(keys) and not _takes_collection(model, names)
        return dotted, value if as_typed else self._parse(value, keys, lambda _: "--set")

    def _assign(self, parent: Any, at: KeyPath, below: tuple[str, ...], value: Any, dotted: str) -> None:
        """Set `value` at the keys `below` the section `at`, which `parent` holds or is to hold."""
        own = at[-1]
        section = parent.get(own) if isinstance(parent, dict) else parent[own]
        if not below:
            self._locations = {path: location for path, location in self._locations.items() if path[: len(at)] != at}
            self._locations[at], parent[own] = "--set", copy.deepcopy(value)
            return
        key, main_key = below[0], _SHORTHANDS.get(at[:-1] if isinstance(own, int) else at)
        if at in _SHORTHANDS and key.isdecimal() and not isinstance(section, list):
            if key == "0":  # one source is the first source
                self._assign(parent, at, below[1:], value, dotted)
                return
            section = parent[own] = [] if section is None else [section]
        if section is None:
            section = parent[own] = {}
            self._locations[at] = "--set"
        elif main_key and isinstance(section, str):
            section = parent[own] = {main_key: section}
        if isinstance(section, dict):
            self._assign(section, (*at, key), below[1:], value, dotted)
        elif isinstance(section, list) and key.isdecimal():
            if int(key) > len(section):
                raise InputError(
                    f"--set {dotted}: {_dotted(at)} has no item {key}. They count from 0, and {len(section)} adds one."
                )
            section += [None] * (int(key) == len(section))
            self._assign(section, (*at, int(key)), below[1:], value, dotted)
        elif isinstance(section, list) and main_key == key:
            raise InputError(f"--set {dotted}: {_dotted(at)} is a list. Name an item, as in {_dotted(at)}.0.{key}.")
        elif isinstance(section, list) and main_key:  # a key without a number is set in every item
            for index in range(len(section)):
                self._assign(section, (*at, index), below, value, dotted)
        else:
            raise InputError(f"--set {dotted}: {_dotted(at)} has no keys here. Set {_dotted(at)} as a whole.")

    def error(self, keys: KeyPath, problem: str) -> InputError:
        """Return an error that names the key, and the line of that key or of its nearest parent in the file."""
        located = (keys[:depth] for depth in range(len(keys), 0, -1) if keys[:depth] in self._locations)
        location = self._locations.get(next(located, ()), str(self.path))
        return InputError(f"{location}: {_dotted(keys)}: {problem}" if keys else f"{location}: {problem}")

    def validate(self, model: type[Model], keys: KeyPath = ()) -> Model:
        """Return the section at `keys` as `model`, or raise an InputError for its first problem."""
        section: Any = self.data
        for key in keys:
            section = section.get(key) or {}
        try:
            return model.model_validate(section)
        except pydantic.ValidationError as failure:
            # A misspelt key is also a missing one, and the spelling is the better thing to report.
            first = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
            where = _existing_path(section, first["loc"], keep_last=first["type"] == "missing")
            raise self.error(keys + where, _explain(model, first)) from None

    def _parse(self, source: str, keys: KeyPath, locate: Callable[[int], str]) -> Any:
        """Return the data of `source`, which belongs at `keys`. `locate` gives the location of a line number."""
        try:
            with warnings.catch_warnings(action="ignore"):
                _check_size(source, locate)
                node = YAML(typ="safe", pure=True).compose(source)
        except RecursionError:
            raise InputError(f"{locate(1)}: nested too deeply. Flatten it.") from None
        except MarkedYAMLError as error:
            line = error.problem_mark.line
            nearby = "".join(source.split("\n")[max(0, line - 1) : line + 1])
            advice = next(advice for sign, advice in _SYNTAX_ADVICE if sign in nearby)
            raise InputError(f"{locate(line + 1)}: not valid YAML: {error.problem}. {advice}") from None
        except (YAMLError, AssertionError) as error:
            line = source.count("\n", 0, getattr(error, "position", 0)) + 1
            raise InputError(f"{locate(line)}: not valid YAML: {str(error).splitlines()[0]}.") from None
        return None if node is None else self._convert(node, keys, locate)

    def _convert(self, node: Any, keys: KeyPath, locate: Callable[[int], str]) -> Any:
        location = locate(node.start_mark.line + 1)
        self._nodes += 1 + len(node.value) // 100  # an alias can repeat a long text as well as a long list
        if len(keys) > _MAX_DEPTH or self._nodes > _MAX_NODES:
            raise InputError(f"{location}: nested or repeated too deeply. Flatten it.")
        self._locations.setdefault(keys, location if keys else str(self.path))
        if isinstance(node, MappingNode):
            return self._mapping(node, keys, locate)
        if isinstance(node, SequenceNode):
            return [self._convert(item, (*keys, index), locate) for index, item in enumerate(node.value)]
        kind = str(node.tag).removeprefix(_STANDARD_TAG)
        if kind.startswith(("!", "python/")):
            raise self.error(keys, f"YAML reads {kind} as a tag. Put the value in quotes.")
        if _UNUSABLE_CHARACTER.search(node.value):
            raise self.error(keys, "holds a NUL or an incomplete Unicode character. Remove it.")
        if kind == "null" and (len(keys) <= 1 or not self.is_text(keys)):
            return None
        return node.value if self.is_text(keys) else _typed(kind, node.value)

    def _mapping(self, node: Any, keys: KeyPath, locate: Callable[[int], str]) -> dict[str, Any]:
        """Convert a mapping. Its own keys override those merged in by `<<`, and earlier merges override later."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, location = key_node.value, locate(key_node.start_mark.line + 1)
            if not isinstance(key, str):
                raise InputError(f"{location}: a key must be plain text. Put a value with braces in quotes.")
            if key == "<<":
                for base in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    inherited = self._convert(base, (*keys, key), locate)
                    if not isinstance(inherited, dict):
                        raise InputError(f"{location}: `<<` takes a mapping.")
                    merged = self._mapping(base, keys, locate) | merged
                continue
            if key in own:
                first = self._locations[(*keys, key)]
                raise InputError(f"{location}: {_dotted((*keys, key))} is set twice, first at {first}. Keep one.")
            self._locations[(*keys, key)] = location
            own[key] = self._convert(value_node, (*keys, key), locate)
        return merged | own


def dump(fields: dict[str, Any]) -> str:
    writer, written = YAML(), io.StringIO()
    writer.width = 1 << 16
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(fields, written)
    return written.getvalue()


def _check_size(source: str, locate: Callable[[int], str]) -> None:
    """Reject a file that is too long or too deep, before ruamel.yaml composes it.

    Composing reads the whole file before anything can be checked, and takes half a minute for a megabyte.
    """
    depth = 0
    for count, event in enumerate(YAML(typ="safe", pure=True).parse(source)):
        if isinstance(event, CollectionStartEvent):
            depth += 1
        elif isinstance(event, CollectionEndEvent):
            depth -= 1
        if depth > _MAX_DEPTH:
            raise InputError(f"{locate(event.start_mark.line + 1)}: nested too deeply. Flatten it.")
        if count > _MAX_EVENTS:
            raise InputError(
                f"{locate(event.start_mark.line + 1)}: over {_MAX_EVENTS:,} keys and values, too many for a settings "
                "file. Move long lists into a file of their own."
            )


def _typed(kind: str, value: str) -> Any:
    """Return a scalar as the number or boolean that YAML reads. Anything else, such as a date, stays text."""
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
    """Return the keys of a pydantic error's location that exist in the data.

    pydantic's locations also name the members of unions, which the user never wrote.
    """
    path: list[str | int] = []
    for key in location:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and isinstance(key, int)):
            path.append(key)
            data = cast(Any, data)[key]
    return (*path, location[-1]) if keep_last else tuple(path)


def _types_in(annotation: Any) -> list[Any]:
    """Return the annotation and every type nested in it."""
    return [annotation, *(inner for argument in get_args(annotation) for inner in _types_in(argument))]


def _section_at(model: Any, location: KeyPath) -> Any:
    """Return the model of the innermost section along these keys."""
    for key in location:
        if key in model.model_fields:
            kinds = _types_in(model.model_fields[key].annotation)
            model = next((kind for kind in kinds if hasattr(kind, "model_fields")), model)
    return model


def _takes_collection(model: Any, keys: KeyPath) -> bool:
    """Return whether the key is a field that holds a list or a mapping."""
    parent = _section_at(model, keys[:-1])
    is_field = keys[-1] in parent.model_fields and (len(keys) == 1 or parent is not _section_at(model, keys[:-2]))
    return is_field and get_origin(parent.model_fields[keys[-1]].annotation) in (list, dict)


def _explain(model: Any, error: Any) -> str:
    """Return one of pydantic's errors as a sentence for the user."""
    kind, location, value = error["type"], error["loc"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key. {nearest(str(location[-1]), _section_at(model, location[:-1]).model_fields)}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "value_error":
        message = str(error["ctx"]["error"])
        return message.rstrip(".?") + ("?" if message.endswith("?") else ".")
    if kind == "literal_error":
        choices = [choice.strip("' ") for choice in error["ctx"]["expected"].replace(" or ", ",").split(",")]
        return f"{value!r:.80} is not a choice. {nearest(str(value), choices)}"
    if kind == "string_type" and isinstance(value, dict) and len(value) == 1 and not any(value.values()):
        return f"YAML reads {{{next(iter(value))!s:.80}}} as a mapping. Put the value in quotes."
    expected = error["msg"].removeprefix("Input should be ").partition(", unable")[0]
    if kind in ("model_type", "dict_type"):
        expected = "a set of `key: value` lines"
    return f"expected {expected}, found {value!r:.80}." if expected != error["msg"] else f"{expected}."
