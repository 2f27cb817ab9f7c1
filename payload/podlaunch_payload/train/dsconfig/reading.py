"""Reads a DeepSpeed file, and gives every setting one spelling, so that no other code needs to know the aliases."""

import contextlib
import copy
import json
from pathlib import Path
from typing import Any

import pydantic

from podlaunch_payload import text
from podlaunch_payload.errors import InputError
from podlaunch_payload.train.dsconfig.table import Key, converted, table

AUTO = "auto"
ZERO = "zero_optimization"
GATHER = "stage3_gather_16bit_weights_on_model_save"
OFFLOADS = ("offload_optimizer", "offload_param")
_MAX_DEPTH = 12


def read(given: str | dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the normalized configuration. `given` is a path relative to `folder`, or the configuration itself."""
    config = _parse(folder / Path(given).expanduser()) if isinstance(given, str) else given
    if isinstance(config, dict) and _depth(config) <= _MAX_DEPTH:
        config = normalized(config)
        if _has_known_form(config):
            return config
    raise InputError('not a DeepSpeed configuration. It needs the form {"zero_optimization": {"stage": 3}}.')


def _parse(path: Path) -> Any:
    """Parse the file as JSON, as Trainer does, or else as Hjson, as DeepSpeed does.

    Hjson also allows comments and trailing commas.
    """
    source = text.read_small(path)
    try:
        return json.loads(source, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        line, problem = error.lineno, error.msg
    except (RecursionError, ValueError):
        return None
    import hjson  # a host without DeepSpeed lacks it

    try:
        return hjson.loads(source, object_pairs_hook=_without_duplicates) or None
    except hjson.HjsonDecodeError as error:
        if error.lineno > line and "eof" not in error.msg:  # JSON's parser stopped at a comment before the fault
            line, problem = error.lineno, error.msg
    except (RecursionError, ValueError, IndexError, OverflowError):  # raised for an unclosed comment, or 1e999
        pass
    raise InputError(f"{path}:{line}: not valid JSON: {problem}. Fix that line.")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a section, and reject a key that has two different values.

    DeepSpeed refuses a repeated key, and Trainer would silently drop the first value.
    """
    section: dict[str, Any] = {}
    for name, value in pairs:
        if section.setdefault(name, value) is not value and section[name] != value:
            raise InputError(f"{name!r:.60} is set twice in the file, to different values. Keep one.")
    return section


def _depth(value: Any, above: int = 0) -> int:
    if above > _MAX_DEPTH or not isinstance(value, dict | list):
        return above
    children = value.values() if isinstance(value, dict) else value
    return max((_depth(child, above + 1) for child in children), default=0)


def _has_known_form(config: dict[str, Any]) -> bool:
    """Return whether the configuration has a key of DeepSpeed's, and the sections that podlaunch reads are mappings."""
    if config and not config.keys() & table()["keys"].keys():
        return False
    sections = [ZERO, *(f"{ZERO}.{name}" for name in OFFLOADS), "bf16", "fp16"]
    sections += ["optimizer", "optimizer.params", "scheduler", "scheduler.params"]
    are_mappings = all(isinstance(value_at(config, dotted), dict | None) for dotted in sections)
    return are_mappings and value_at(config, f"{ZERO}.stage") in (None, *range(4))


def value_at(config: dict[str, Any], dotted: str) -> Any:
    """Return the value of a dotted key such as `optimizer.params.lr`, or None."""
    value: Any = config
    for name in dotted.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def set_value(config: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for name in parents:
        config = config.setdefault(name, {})
    config[last] = value


def normalized(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without nulls, in the spellings and types that both DeepSpeed and Trainer understand.

    Invalid values stay as they are, so that `checking` can report them.
    """
    config = _without_nulls(copy.deepcopy(config))
    zero = config.get(ZERO)
    if isinstance(zero, bool):  # the oldest form, which has its one setting beside it
        bucket = {"allgather_bucket_size": config.pop("allgather_size")} if zero and "allgather_size" in config else {}
        zero = config[ZERO] = {"stage": int(zero), **bucket}
    if isinstance(zero, dict) and "cpu_offload_params" in zero:  # as DeepSpeed spelt it before it had `offload_param`
        zero.setdefault("cpu_offload_param", zero.pop("cpu_offload_params"))
    _apply_aliases(config, table()["keys"])
    if isinstance(zero, dict):
        _fill_zero_defaults(zero)
    return config


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    """Drop nulls. To DeepSpeed a null means the default, but accelerate fails on a section that is null."""
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in section.items()
        if value is not None
    }


def _apply_aliases(section: dict[str, Any], keys: dict[str, Key]) -> None:
    """Rename each key to its main spelling and convert its value, in place and in all nested sections."""
    for name, key in keys.items():
        for spelling in (alias for alias in (name, *key.get("also", ())) if alias in section):
            section[spelling] = _converted_if_valid(section[spelling], key)
            # Two spellings that disagree both stay.
            if spelling != name and section.setdefault(name, section[spelling]) == section[spelling]:
                del section[spelling]
        if (switch := key.get("switch", "")) and switch in section:
            _replace_switch(section, switch, name)
        if "keys" in key and isinstance(section.get(name), dict):
            _apply_aliases(section[name], key["keys"])


def _converted_if_valid(value: Any, key: Key) -> Any:
    with contextlib.suppress(pydantic.ValidationError):
        return converted(value, key)
    return value


def _replace_switch(section: dict[str, Any], switch: str, name: str) -> None:
    """Turn `cpu_offload: true` into `offload_optimizer: {device: cpu}`.

    A switch that contradicts the section stays, so that `checking` can report it.
    """
    is_on = _converted_if_valid(section[switch], {"type": "bool"})
    if is_on is True:
        section.setdefault(name, {"device": "cpu"})
    is_offloaded = (value_at(section, f"{name}.device") or "none") != "none"
    if is_on is is_offloaded:
        del section[switch]


def _fill_zero_defaults(zero: dict[str, Any]) -> None:
    # accelerate needs a stage. It takes "auto" for stage 2 and for no offloading.
    zero["stage"] = 2 if zero.get("stage") == AUTO else zero.get("stage", 0)
    pin_memory = zero.pop("cpu_offload_use_pin_memory", None)
    for offload in (zero[name] for name in OFFLOADS if isinstance(zero.get(name), dict)):
        if offload.get("device") == AUTO:
            offload["device"] = "none"
        if pin_memory is not None:
            offload.setdefault("pin_memory", pin_memory)
