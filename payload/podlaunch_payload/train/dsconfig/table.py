"""What the pinned DeepSpeed and Trainer accept in a configuration.

`table.json` is what this module prints when it is run in the `cpu` environment, and a test checks that. The launcher
only reads that file: `describe` and the code below it run only to write the file again.
"""

import enum
import functools
import importlib
import inspect
import json
import sys
import types
import typing
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

TABLE_FILE = Path(__file__).with_name("table.json")
_TYPES: dict[str, Any] = {"bool": bool, "int": int, "float": pydantic.FiniteFloat, "str": str}
_BOUNDS = ("ge", "gt", "le")


class Key(typing.TypedDict, total=False):
    """One key of a configuration. One that has neither `type` nor `keys` may hold anything."""

    type: str
    choices: list[Any]
    bounds: dict[str, float]
    also: list[str]  # its other spellings
    switch: str  # an older true-or-false key, which stands for {"device": "cpu"} here
    keys: dict[str, "Key"]
    is_strict: bool  # whether DeepSpeed rejects other keys than `keys`, or skips them


class Table(typing.TypedDict):
    version: str
    keys: dict[str, Key]
    removed: dict[str, str]  # dotted keys, each with the first sentence of DeepSpeed's error
    optimizers: dict[str, list[str]]  # their parameters; DeepSpeed's own have names in lower case
    schedulers: dict[str, dict[str, bool]]  # whether each parameter is required
    compared: list[str]  # the dotted keys that Trainer compares with its arguments
    filled: list[str]  # those where it takes "auto"


@functools.cache
def table() -> Table:
    return typing.cast(Table, json.loads(TABLE_FILE.read_text()))


def converted(value: Any, key: Key) -> Any:
    """Return the value as DeepSpeed's models convert it, such as 5e8 to an int. Raise ValidationError if invalid."""
    if "type" not in key:
        return value
    value = _adapter(key["type"], **key.get("bounds", {})).validate_python(value)
    return _choice_adapter(*key["choices"]).validate_python(value) if "choices" in key else value


@functools.cache
def _adapter(kind: str, **bounds: Any) -> pydantic.TypeAdapter[Any]:
    bounded: Any = Annotated[_TYPES[kind], pydantic.Field(**bounds)]
    return pydantic.TypeAdapter(bounded)


@functools.cache
def _choice_adapter(*choices: Any) -> pydantic.TypeAdapter[Any]:
    one_of: Any = Literal[choices]
    return pydantic.TypeAdapter(one_of)


def describe() -> Table:
    """Derive the table from the installed DeepSpeed, torch and transformers."""
    config = importlib.import_module("deepspeed.runtime.config")
    removed = config._REMOVED_TOP_LEVEL_CONFIG_KEYS | {
        f"zero_optimization.{name}": message for name, message in config._REMOVED_ZERO_CONFIG_KEYS.items()
    }
    keys = _describe_keys(config)
    compared, filled = _keys_of_trainer()
    return {
        "version": importlib.import_module("deepspeed").__version__,
        "keys": {name: key for name, key in sorted(keys.items()) if name not in removed},
        "removed": {name: message.split(". ")[0].split(";")[0] for name, message in removed.items()},
        "optimizers": _describe_optimizers(config),
        "schedulers": _describe_schedulers(),
        "compared": compared,
        "filled": filled,
    }


class _KeyRecorder(dict[str, Any]):
    """A configuration that notes which keys are looked up in it, since DeepSpeed has no list of them."""

    def __init__(self, **values: Any) -> None:
        super().__init__(values)
        self.looked_up: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.looked_up.add(name)
        return super().get(name, default)

    def __contains__(self, name: object) -> bool:
        self.looked_up.add(str(name))
        return super().__contains__(name)

    def keys(self) -> Any:
        return self

    def __copy__(self) -> "_KeyRecorder":
        return self


def _describe_keys(config: Any) -> dict[str, Key]:
    plain = ("aio", "checkpoint", "data_types", "flops_profiler", "torch_autocast")
    sections = {name: _KeyRecorder() for name in plain} | {
        name: _KeyRecorder(type="Any") for name in ("optimizer", "scheduler")
    }
    top = _KeyRecorder(train_batch_size=1, **sections)
    parsed = config.DeepSpeedConfig(top)
    # `deepspeed.initialize` reads the last two itself.
    keys: dict[str, Key] = {name: {} for name in (*top.looked_up, "sequence_parallel_size", "data_parallel_size")}
    for name, section in sections.items():
        keys[name] = {"keys": {inner: {} for inner in sorted(section.looked_up)}, "is_strict": False}
    models = {
        "zero_optimization": parsed.zero_config,
        "fp16": parsed.float16_config,
        "bf16": parsed.bfloat16_config,
        "compile": parsed.compile_config,
        "hybrid_engine": parsed.hybrid_engine,
        "tensor_parallel": parsed.tensor_parallel_config,
        "quantization": parsed.quantization_config,
    }
    keys |= {name: _describe_model(type(model)) for name, model in models.items()}
    keys |= _describe_model(type(parsed.monitor_config))["keys"]
    keys["comms_logger"] = _describe_model(importlib.import_module("deepspeed.comm.config").CommsLoggerConfig)
    older = importlib.import_module("deepspeed.runtime.precision_config").BFLOAT16_OLD
    keys["bf16"]["also"] = [older]
    del keys[older]
    return keys


def _describe_model(model: Any) -> Key:
    """Describe one of DeepSpeed's pydantic models.

    A key with an alias is named by the alias, since Trainer and accelerate look only for that.
    """
    names = {name: field.alias or name for name, field in model.model_fields.items()}
    keys = {names[name]: _describe_field(field) for name, field in model.model_fields.items()}
    for name, field in model.model_fields.items():
        extra = field.json_schema_extra or {}
        if names[name] != name:
            keys[names[name]].setdefault("also", []).append(name)
        if extra.get("deprecated") and extra.get("new_param") in names:
            del keys[name]
            successor = keys[names[extra["new_param"]]]
            if "new_param_fn" in extra:
                assert extra["new_param_fn"](True).device == "cpu", name
                successor["switch"] = name
            else:
                successor.setdefault("also", []).append(name)
    return {"keys": keys, "is_strict": model.model_config["extra"] == "forbid"}


def _describe_field(field: Any) -> Key:
    is_union = typing.get_origin(field.annotation) in (typing.Union, types.UnionType)
    kinds = [member for member in typing.get_args(field.annotation) if member is not type(None)] if is_union else []
    kind = kinds[0] if len(kinds) == 1 else field.annotation
    if hasattr(kind, "model_fields"):
        return _describe_model(kind)
    if isinstance(kind, enum.EnumMeta):
        choices = [member.value for member in typing.cast(Any, kind)]
        return {"type": type(choices[0]).__name__, "choices": choices}
    if kind not in (bool, int, float, str):
        return {}
    bounds = {name: getattr(rule, name) for rule in field.metadata for name in _BOUNDS if hasattr(rule, name)}
    return {"type": kind.__name__, "bounds": bounds} if bounds else {"type": kind.__name__}


def _parameters(cls: Any) -> dict[str, bool]:
    """Return whether each parameter of a class is required, except the first, which DeepSpeed's engine passes."""
    parameters = list(inspect.signature(cls).parameters.values())[1:]
    return {parameter.name: parameter.default is parameter.empty for parameter in parameters}


def _describe_optimizers(config: Any) -> dict[str, list[str]]:
    """Return each optimizer's parameters. The list is empty where DeepSpeed sorts them out itself, as for Muon."""
    optim = importlib.import_module("torch.optim")
    adam, lamb, lion = (importlib.import_module(f"deepspeed.ops.{name}") for name in ("adam", "lamb", "lion"))
    classes = {
        name: [cls]
        for name, cls in vars(optim).items()
        if inspect.isclass(cls) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
    }
    classes |= {name: [] for name in config.DEEPSPEED_OPTIMIZERS}
    classes |= {name: [adam.FusedAdam, adam.DeepSpeedCPUAdam] for name in ("adam", "adamw")}
    classes |= {"lamb": [lamb.FusedLamb], "lion": [lion.FusedLion, lion.DeepSpeedCPULion], "adagrad": [optim.Adagrad]}
    return {
        name: sorted({parameter for cls in candidates for parameter in _parameters(cls)})
        for name, candidates in sorted(classes.items())
    }


def _describe_schedulers() -> dict[str, dict[str, bool]]:
    deepspeed_module, torch_module = map(
        importlib.import_module, ("deepspeed.runtime.lr_schedules", "torch.optim.lr_scheduler")
    )
    classes = {name: getattr(torch_module, name) for name in torch_module.__all__ if name != "LRScheduler"}
    classes |= {name: getattr(deepspeed_module, name) for name in deepspeed_module.VALID_LR_SCHEDULES}
    return {name: _parameters(cls) for name, cls in sorted(classes.items())}


def _keys_of_trainer() -> tuple[list[str], list[str]]:
    """Let Trainer process a configuration, and return the keys that it compares and all the keys that it fills."""
    from unittest import mock

    integration = importlib.import_module("transformers.integrations.deepspeed")
    config = integration.HfTrainerDeepSpeedConfig({"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}})
    arguments = mock.MagicMock(**{"get_warmup_steps.return_value": 1})
    config.get_value = lambda _: "auto"
    with (
        mock.patch.object(config, "fill_match") as comparing,
        mock.patch.object(config, "fill_only") as filling,
    ):
        config.trainer_config_process(arguments)
        config.trainer_config_finalize(arguments, mock.MagicMock(), 1)
    compared = sorted(call.args[0] for call in comparing.call_args_list)
    return compared, sorted([*compared, *(call.args[0] for call in filling.call_args_list)])


def _format_json(value: Any, depth: int) -> str:
    """Return JSON with a line for each key that has no keys of its own, so that a new version's diff is readable."""
    if not isinstance(value, dict) or (depth > 1 and not any(isinstance(child, dict) for child in value.values())):
        return json.dumps(value)
    lines = [
        f"{' ' * (depth + 1)}{json.dumps(name)}: {_format_json(child, depth + 1)}" for name, child in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{' ' * depth}}}"


if __name__ == "__main__":
    sys.stdout.write(_format_json(describe(), 0) + "\n")
