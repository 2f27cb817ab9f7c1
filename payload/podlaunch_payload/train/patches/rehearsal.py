"""Under `launch rehearse`, makes any Trainer's run a few steps of a small model, with nothing published.

Loaded while transformers is being imported, so nothing here imports it at the top.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from podlaunch_payload.helper import locks
from podlaunch_payload.train import xla
from podlaunch_payload.train.tasks import miniature

VARIABLE = "LAUNCH_REHEARSAL"
# Set on the stack's own hosts, where the job keeps its precision, its optimizer and its kernels.
ON_HOSTS_VARIABLE = "PODLAUNCH_REHEARSAL_ON_HOSTS"
STEPS, SAVE_STEPS = 6, 2
# This attempt waits at the end of this step, one past a save, to be killed.
HELD_ATTEMPT, HELD_STEP = 2, 5
MOST_BATCH = 2
_EVALUATED_ROWS = 8
_SPEED_UPS = ("use_liger_kernel", "torch_compile", "activation_offloading", "dataloader_pin_memory")
_PRECISIONS = ("bf16", "fp16", "bf16_full_eval", "fp16_full_eval")
_OF_THE_HUB = ("revision", "subfolder", "token", "cache_dir", "variant", "use_safetensors", "gguf_file")
_OF_GPUS = ("device_map", "max_memory")


def is_on() -> bool:
    return VARIABLE in os.environ


def _is_on_hosts() -> bool:
    return ON_HOSTS_VARIABLE in os.environ


def shorten(arguments: Any, has_global_batch: bool) -> None:
    """Under SPMD, arguments that `has_global_batch` hold the batch of all devices together."""
    evaluates = getattr(arguments.eval_strategy, "value", arguments.eval_strategy) != "no"
    changes: dict[str, Any] = {
        "max_steps": STEPS,
        "logging_strategy": "steps",
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "steps",
        "save_steps": SAVE_STEPS,
        "push_to_hub": False,
        **({"eval_strategy": "steps", "eval_steps": SAVE_STEPS, "eval_delay": 0} if evaluates else {}),
    }
    if not _is_on_hosts():
        changes |= dict.fromkeys((*_SPEED_UPS, *_PRECISIONS), False) | {"tf32": None, "torch_compile_backend": None}
        changes["optim"] = _on_processors(getattr(arguments.optim, "value", arguments.optim))
    for name, value in changes.items():
        if hasattr(arguments, name):
            setattr(arguments, name, value)
    most = MOST_BATCH * (int(os.environ[xla.DEVICES_VARIABLE]) if has_global_batch else 1)
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        setattr(arguments, name, min(getattr(arguments, name), most))
    arguments.gradient_accumulation_steps = min(arguments.gradient_accumulation_steps, MOST_BATCH)


def shortened(settings: dict[str, Any]) -> dict[str, Any]:
    """The changes for the Keras trainer."""
    sizes = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    changes = {"max_steps": STEPS, "logging_steps": 1, "save_strategy": "steps", "save_steps": SAVE_STEPS}
    precision = {} if _is_on_hosts() else {"bf16": False}
    return changes | precision | {name: min(settings[name], MOST_BATCH) for name in sizes}


def hold_after(step: int) -> None:
    if is_on() and (int(os.environ["LAUNCH_ATTEMPT"]), step) == (HELD_ATTEMPT, HELD_STEP):
        threading.Event().wait()


def _on_processors(optimizer: str) -> str:
    needs_gpu = any(word in optimizer for word in ("paged", "8bit", "4bit", "apex", "bnb"))
    return "adamw_torch" if needs_gpu else optimizer


def prepare(trainer: Any) -> None:
    import transformers

    class Hold(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            hold_after(state.global_step)

    trainer.add_callback(Hold())
    if hasattr(rows := trainer.eval_dataset, "select"):
        # At least one whole batch, since `dataloader_drop_last` would leave nothing of a smaller one.
        ranks = int(os.environ.get(xla.DEVICES_VARIABLE) or os.environ.get("WORLD_SIZE", "1"))
        trainer.eval_dataset = rows.select(range(min(len(rows), max(_EVALUATED_ROWS, MOST_BATCH * ranks))))


def patch_models(module: ModuleType) -> None:
    """A script's models are shrunk as it loads them, so that no weights are downloaded."""
    base = module.PreTrainedModel
    load, build = base.from_pretrained.__func__, base._from_config.__func__

    @functools.wraps(load)
    def load_small(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **given: Any) -> Any:
        place = pretrained_model_name_or_path
        given = {name: value for name, value in given.items() if name not in _OF_GPUS or "quantization_config" in given}
        config = given.get("config")
        _without_flash(config, given)
        if not hasattr(config, "to_dict"):
            hub = {name: given[name] for name in _OF_THE_HUB[:4] if given.get(name)}
            config = cls.config_class.from_pretrained(config or place, **hub)
        if place is None or getattr(config, miniature.MARK, False):
            return load(cls, place, *args, **given)
        if hasattr(given.get("config"), "to_dict"):
            given["config"] = miniature.shrunk(config)
        given = {name: value for name, value in given.items() if name not in _OF_THE_HUB}
        model = load(cls, str(_miniature_of(cls, config, bool(given.get("trust_remote_code")))), *args, **given)
        if hasattr(model, "config"):  # with `output_loading_info` it is a pair
            # trl finds the tokenizer by this name. An adapter names its base by `model.name_or_path`, the miniature.
            model.config._name_or_path = str(place)
        return model

    def build_small(cls: Any, /, config: Any, **given: Any) -> Any:
        _without_flash(config, given)
        return build(cls, miniature.shrunk(config), **given)

    base.from_pretrained, base._from_config = classmethod(load_small), classmethod(build_small)


def _without_flash(config: Any, given: dict[str, Any]) -> None:
    """The Auto classes move this argument into the config."""
    if _is_on_hosts():
        return
    if "flash" in str(given.get("attn_implementation")):
        del given["attn_implementation"]
    if "flash" in str(getattr(config, "_attn_implementation", None)):
        config._attn_implementation = None


def _miniature_of(model_class: Any, config: Any, trusts: bool) -> Path:
    """Made in a process of its own: in a rank, ZeRO-3 would shard it, and it would use up random numbers."""
    digest = hashlib.sha256(f"{model_class.__name__} {config.to_json_string()}".encode()).hexdigest()[:16]
    folder = Path(os.environ["LAUNCH_ATTEMPT_DIR"]).parent / "miniatures" / digest
    with locks.holding(folder.with_suffix(".making")):
        if not folder.exists():
            config.save_pretrained(source := folder.with_suffix(".source"))
            request = {"source": str(source), "target": str(folder), "changes": {}, "trust_remote_code": trusts}
            env = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCH_")}
            command = [sys.executable, "-P", "-m", miniature.__name__]
            said = json.dumps(request | {"class": model_class.__name__}).encode()
            subprocess.run(command, input=said, env=env | {"USE_TORCH_XLA": "0"}, stdout=subprocess.DEVNULL, check=True)
    return folder
