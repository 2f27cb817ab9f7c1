"""Warns once if XLA keeps compiling in a training loop, and says which of the model's inputs change their shape.

A step is a call of an optimizer's `step`, so a whole evaluation counts as part of one step. Only a counter and the
tensors' shapes are read, and neither waits for the device.
"""

import collections
import inspect
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from podlaunch_payload.startup import guard

# Among the last _WINDOW steps, the first two compile, and so may the first log, save, evaluation and short batch.
_WINDOW, _SUSPICIOUS, _TOO_MANY = 100, 5, 10
_USUAL_SHAPES = 2  # a whole batch, and an epoch's last
_SHOWN_INPUTS, _SHOWN_SHAPES = 2, 3

_PROVIDES = "the warning about recompiling"

Shape = list[int]


def watch(metrics: ModuleType) -> None:
    """Start watching the job's optimizers. Only one process of a job does, so that there is one warning."""
    if os.environ["LAUNCH_WORKER"] == os.environ["LOCAL_RANK"] == "0":
        register_optimizer_step_post_hook(_Watch(metrics).on_step)


class _Loop:
    """The steps of one optimizer. Each stage of a job has its own, and begins by compiling."""

    def __init__(self, compilations: int) -> None:
        self.compilations = compilations
        self.recent: collections.deque[bool] = collections.deque(maxlen=_WINDOW)  # whether each step compiled


class _Watch:
    def __init__(self, metrics: ModuleType) -> None:
        self._metrics = metrics
        self._loops: weakref.WeakKeyDictionary[Any, _Loop] = weakref.WeakKeyDictionary()
        self._inputs: _InputShapes | None = None  # noted only under suspicion, since its hooks run for every module
        self._has_warned = False
        self._lock = threading.Lock()  # a process may have a thread for each of two devices

    def on_step(self, optimizer: Any, *_: Any) -> None:
        with self._lock, guard.bookkeeping("torch-xla", _PROVIDES):
            if self._has_warned:
                return
            compilations = self._metrics.counter_value("UncachedCompile") or 0
            loop = self._loops.setdefault(optimizer, _Loop(0))
            loop.recent.append(compilations != loop.compilations)
            loop.compilations = compilations
            if self._inputs and sum(loop.recent) >= _TOO_MANY:
                self._has_warned = True
                guard.warn(describe(sum(loop.recent), len(loop.recent), self._inputs.shapes))
            is_suspicious = not self._has_warned and any(
                sum(each.recent) >= _SUSPICIOUS for each in self._loops.values()
            )
            if is_suspicious and not self._inputs:
                self._inputs = _InputShapes()
            elif self._inputs and not is_suspicious:
                self._inputs.stop()
                self._inputs = None


class _InputShapes:
    """Notes the shapes of the tensors that the script passes to its modules while it trains."""

    def __init__(self) -> None:
        self.shapes: dict[tuple[int, str], list[Shape]] = {}  # the first distinct ones, by module and argument
        self._thread = threading.local()
        # An older torch refuses `with_kwargs`, and no other hook may be left behind then.
        self._hooks = [
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
            register_module_forward_pre_hook(self._enter),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def _leave(self, module: Any, args: tuple[Any, ...], *rest: Any) -> None:
        """`rest` is the keyword arguments and the output. After an exception, torch passes only the output."""
        if torch.compiler.is_compiling():
            return
        self._thread.depth = max(0, getattr(self._thread, "depth", 0) - 1)
        if self._thread.depth or not torch.is_grad_enabled() or len(rest) < 2:
            return
        with guard.bookkeeping("torch", _PROVIDES):
            named = dict(zip(_argument_names(module, len(args)), args, strict=True)) | rest[0]
            for name, shape in _shapes_in(named):
                seen = self.shapes.setdefault((id(module), name), [])
                if shape not in seen and len(seen) < _SHOWN_SHAPES:
                    seen.append(shape)


def _argument_names(module: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # a compiled function has no signature
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"argument {number}" for number in range(len(names) + 1, count + 1))][:count]


def _shapes_in(value: Any, name: str = "") -> Iterator[tuple[str, Shape]]:
    """Yield the name and the shape of each tensor in a nested value."""
    if isinstance(value, torch.Tensor):
        yield name, list(value.shape)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _shapes_in(item, str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _shapes_in(item, f"{name}[{index}]")


def describe(compiling_steps: int, steps: int, shapes: Mapping[tuple[int, str], list[Shape]]) -> str:
    """Return the warning: how often XLA compiled, which shapes changed, and what to do."""
    problem = f"XLA keeps compiling, in {compiling_steps} of the last {steps} steps, which makes training very slow."
    changing = [(name, seen) for (_, name), seen in shapes.items() if len(seen) > _USUAL_SHAPES]
    if changing:
        changing.sort(key=lambda pair: pair[0] != "input_ids")
        shown = "; ".join(f"{name} {' then '.join(map(str, seen))}" for name, seen in changing[:_SHOWN_INPUTS])
        return (
            f"{problem} The model's inputs change their shape: {shown}. Pad every batch to one shape. With trl, set "
            "pad_to_multiple_of to max_length, and leave padding_free off"
        )
    if not shapes:
        evidence = "The script passes no tensor to a module, so the shapes of its inputs are unknown."
    else:
        has_short_batch = any(len(seen) > 1 for seen in shapes.values())
        evidence = f"No input of the model changed its shape{' more than once' if has_short_batch else ''}."
    return (
        f"{problem} {evidence} Look for a shape that depends on the data, as after indexing with a mask or nonzero(), "
        "and for code that differs from step to step. PT_XLA_DEBUG_LEVEL=1 in the job's `env` logs the line that "
        "starts each compilation"
    )
