"""Runs at the start of every Python process of a job, so that users' scripts need no change."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

_REPORT_TO = "LAUNCH_RANK_REPORT"
_WORKAROUNDS = "podlaunch_payload.train.patches.workarounds"
_JOINING = "podlaunch_payload.train.patches.joining"


def install() -> None:
    # Taken out of the environment, since a child's exception is not the rank's failure.
    if report_path := os.environ.pop(_REPORT_TO, None):
        _report_uncaught_exceptions(report_path)
    patches = {
        "transformers.trainer": "podlaunch_payload.train.patches.trainer:patch_trainer",
        "transformers.training_args": "podlaunch_payload.train.patches.arguments:patch_arguments",
        "transformers.integrations.sdpa_attention": f"{_WORKAROUNDS}:avoid_quadratic_attention",
        "deepspeed": f"{_WORKAROUNDS}:patch_deepspeed",
        "torch.utils.file_baton": f"{_WORKAROUNDS}:lock_builds_by_flock",
        "torch.distributed": f"{_WORKAROUNDS}:patch_rendezvous",
        "accelerate.state": f"{_JOINING}:join_ranks_on_cpu",
    }
    if "LAUNCH_RANKS_MUST_JOIN" in os.environ:
        patches["torch.optim.optimizer"] = f"{_JOINING}:require_joined_ranks"
    if "LAUNCH_JAX_COORDINATOR" in os.environ:
        patches["jax"] = "podlaunch_payload.train.jax.joining:patch_jax"
        patches["keras"] = "podlaunch_payload.train.jax.joining:seed_keras"
    if "LAUNCH_REHEARSAL" in os.environ:
        patches["transformers.modeling_utils"] = "podlaunch_payload.train.patches.rehearsal:patch_models"
    for name in patches.keys() & sys.modules.keys():
        _resolve(patches.pop(name))(sys.modules[name])
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport(patches))


def _resolve(target: str) -> Callable[[ModuleType], None]:
    module, _, function = target.partition(":")
    patch: Callable[[ModuleType], None] = getattr(importlib.import_module(module), function)
    return patch


class _AfterImport:
    """Patches a module when the job imports it. A job that never does pays nothing."""

    def __init__(self, patches: dict[str, str]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if name in self._patches:
                _resolve(self._patches.pop(name))(module)

        loader.exec_module = execute_and_patch
        return spec


def _report_uncaught_exceptions(report_path: str) -> None:
    """A rank can hang on its way out, and its peers can fail before it has exited."""
    show, rank_pid = sys.excepthook, os.getpid()

    def show_and_report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        import time
        import traceback
        from pathlib import Path

        from podlaunch_payload import records
        from podlaunch_payload.agent.masking import Masker
        from podlaunch_payload.agent.protocol import RankReport

        failed_at = time.time()
        show(kind, error, trace)
        if os.getpid() == rank_pid:
            words = Masker.from_environment().mask("".join(traceback.format_exception(error)))
            path = Path(report_path)
            records.save(path, RankReport(int(path.stem), failed_at, 1, words[-4000:]), durable=False)

    sys.excepthook = show_and_report
