"""Converts tools, calls and results from the forms of OpenAI, Anthropic, Gemini, Bedrock and ShareGPT into one form.

In all functions, `name` is the value's path, for error messages.
"""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.data import values
from podlaunch_payload.train.data.formats.base import ObjectWithNull, typed
from podlaunch_payload.train.data.unread_values import is_empty

_SCHEMA_KEYS = ("parameters", "input_schema", "inputschema", "parametersjsonschema")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
# The keys under which a list of tools, or one tool, is wrapped.
_LIST_KEYS = ("tools", "functiondeclarations", "function_declarations")
_TOOL_KEYS = ("function", "toolspec")
# In a JSON Schema, these are the only keywords whose value may be null.
_NULLABLE_KEYWORDS = ("default", "const")


class Call(TypedDict):
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: NotRequired[str]


def definitions(value: Any, name: str) -> list[dict[str, Any]]:
    """Return a row's tools, each as `{"type": "function", "function": {"name": ...}}`, which templates expect."""
    given = values.decoded(value, name)
    if isinstance(given, list):
        return [tool for index, each in enumerate(given) for tool in definitions(each, f"{name}[{index}]")]
    if not isinstance(given, dict):
        raise _not_a_tool_error(given, name)
    rest = dict(given)
    key, inner = values.take(rest, (*_LIST_KEYS, *_TOOL_KEYS))
    if key == "function" and isinstance(inner, dict):  # the usual form, which keeps its keys and their order
        tool = _without_nulls(json_value(given | {key: _function(inner, f"{name}.{key}")}, name))
        return [tool if "type" in tool else {"type": "function"} | tool]
    if rest.get("type") == "function":
        del rest["type"]
    if key and is_empty(rest):
        return definitions(inner, f"{name}.{key}")
    if key:
        raise InputError(f"{name}: has {values.describe_keys(list(rest))} beside {key}. Keep only {key}.")
    return [{"type": "function", "function": _without_nulls(json_value(_function(rest, name), name))}]


def parameter_names(tools: list[dict[str, Any]]) -> dict[str, set[str]]:
    """Return the names of each tool's parameters, by the tool's name."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    return {
        tool: set(schema["properties"])
        for tool, schema in schemas.items()
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict)
    }


def take_call(rest: dict[Any, Any], name: str, parameters: Mapping[str, set[str]]) -> Call:
    """Remove a call's keys from `rest`, and return the call. `parameters` comes from `parameter_names`."""
    keys = list(rest)
    _, call_id = values.take(rest, ("call_id", "tooluseid", "id"))
    if rest.get("type") == "function":
        del rest["type"]
    if isinstance(rest.get("function"), dict):
        rest |= {key: value for key, value in rest.pop("function").items() if value is not None}
        name += ".function"
    _, tool = values.take(rest, ("name",))
    if not isinstance(tool, str) or not tool.strip():
        raise InputError(
            f"{name}: has {values.describe_keys(keys)}, but no name of a tool. "
            'Write a call as {"type": "function", "function": {"name": "...", "arguments": {...}}}.'
        )
    key, given = values.take(rest, _ARGUMENT_KEYS)
    arguments = json_object(given, f"{name}.{key}")
    if isinstance(given, dict) and tool in parameters:
        # A JSON file that was exported from Arrow has a null for every argument of the other tools.
        arguments = {key: value for key, value in arguments.items() if value is not None or key in parameters[tool]}
    call: Call = {"name": values.text(tool, f"{name}.name"), "arguments": arguments}
    if call_id:
        call["id"] = values.text(call_id, f"{name}.id")
    return call


def json_object(value: Any, name: str) -> dict[str, Any]:
    """Return an object that may be given as a JSON string. Null and "" are an empty object."""
    if value is None or value == [] or (isinstance(value, str) and value.strip() in ("", "null")):
        return {}
    decoded = json_value(values.decoded(value, name), name)
    if not isinstance(decoded, dict):
        raise InputError(f'{name}: expected a JSON object, found {value!r:.60}. Write it as {{"key": "value"}}.')
    return decoded


def json_text(value: Any, name: str) -> str:
    return json.dumps(json_value(value, name), ensure_ascii=False)


def json_value(value: Any, name: str) -> Any:
    """Return a value with real numbers, and without the nulls that Arrow has filled in. It must be valid as JSON."""
    try:
        plain = typed(_without_padding(value), name)
        values.text(json.dumps(plain, ensure_ascii=False), name)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: cannot be written as JSON ({error}). Store it as a JSON string.") from None
    return plain


def _without_padding(value: Any) -> Any:
    if isinstance(value, dict):
        keeps_nulls = isinstance(value, ObjectWithNull)
        return {key: _without_padding(inner) for key, inner in value.items() if keeps_nulls or inner is not None}
    if not isinstance(value, list):
        return value
    if value and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value):  # Arrow's map type
        return {key: _without_padding(inner) for key, inner in value}
    return [_without_padding(inner) for inner in value]


def _function(given: dict[Any, Any], name: str) -> dict[str, Any]:
    """Return a tool's name, description and schema, with the schema as an object under `parameters`."""
    if not isinstance(given.get("name"), str):
        raise _not_a_tool_error(given, name)
    key, schema = values.take(dict(given), _SCHEMA_KEYS)
    if not key:
        return given
    if isinstance(schema, str):
        schema = values.decoded(schema, f"{name}.{key}") if schema.strip() else {}
    if isinstance(schema, dict) and list(schema) == ["json"]:  # Bedrock
        schema = schema["json"]
    return dict(
        ("parameters", schema) if own == key else (own, inner) for own, inner in given.items() if inner is not None
    )


def _without_nulls(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_nulls(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: inner if key in _NULLABLE_KEYWORDS else _without_nulls(inner)
        for key, inner in schema.items()
        if inner is not None or key in _NULLABLE_KEYWORDS
    }


def _not_a_tool_error(given: Any, name: str) -> InputError:
    return InputError(
        f"{name}: expected a tool with a name, found {given!r:.60}. "
        'Write it as {"type": "function", "function": {"name": "...", "description": "...", "parameters": {...}}}. '
        "If the field means something else, list it under train.data.ignore."
    )
