"""Under `launch rehearse`, makes any Trainer's run a few steps of a small model, with nothing published.

Loaded while transformers is being imported, so nothing here imports it at the top.
"""

import copy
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
from podlaunch_payload.train.tasks.messages import MiniatureRequest

VARIABLE = "LAUNCH_REHEARSAL"
# Set on the stack's own hosts, where the job keeps its precision, its optimizer and its kernels.
ON_HOSTS_VARIABLE = "PODLAUNCH_REHEARSAL_ON_HOSTS"
STEPS, SAVE_STEPS = 6, 2
# This attempt waits at the end of this step, one past a save, to be killed.
HELD_ATTEMPT, HELD_STEP = 2, 5
MAX_BATCH = 2  # the limit on both the batch of one device and the accumulation steps
_EVALUATED_ROWS = 8
# The limits on the completions of one prompt, and on their length.
MAX_GROUP, _COMPLETION_TOKENS = 8, 12
_SPEED_UPS = ("use_liger_kernel", "torch_compile", "activation_offloading", "dataloader_pin_memory")
_PRECISIONS = ("bf16", "fp16", "bf16_full_eval", "fp16_full_eval")
# Options of from_pretrained. The first group also applies to a config.
_HUB_LOCATION_OPTIONS = ("revision", "subfolder", "token", "cache_dir")
_HUB_OPTIONS = (*_HUB_LOCATION_OPTIONS, "variant", "use_safetensors", "gguf_file")
_GPU_OPTIONS = ("device_map", "max_memory")


def is_on() -> bool:
    return VARIABLE in os.environ


def _is_on_hosts() -> bool:
    return ON_HOSTS_VARIABLE in os.environ


def shorten(arguments: Any, has_global_batch: bool) -> None:
    """Change a Trainer's arguments to those of a rehearsal: a few small steps, with frequent saves.

    `has_global_batch` says that the batch sizes are those of all devices together, as they can be under SPMD.
    """
    if getattr(arguments, "evaluation_strategy", None):  # an older name, which takes precedence
        arguments.eval_strategy, arguments.evaluation_strategy = arguments.evaluation_strategy, None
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
        changes["optim"] = _cpu_optimizer(getattr(arguments.optim, "value", arguments.optim))
    for name, value in changes.items():
        if hasattr(arguments, name):
            setattr(arguments, name, value)
    max_batch = MAX_BATCH * int(os.environ[xla.DEVICES_VARIABLE]) if has_global_batch else MAX_BATCH
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        setattr(arguments, name, min(getattr(arguments, name), max_batch))
    arguments.gradient_accumulation_steps = min(arguments.gradient_accumulation_steps, MAX_BATCH)
    _shorten_generation(arguments)


def _shorten_generation(arguments: Any) -> None:
    """Make the completions of a Trainer that generates few and short, in batches that hold whole groups."""
    if getattr(arguments, "max_completion_length", None):
        arguments.max_completion_length = min(arguments.max_completion_length, _COMPLETION_TOKENS)
    if not getattr(arguments, "num_generations", None):
        return
    group = arguments.num_generations = min(arguments.num_generations, MAX_GROUP)
    arguments.per_device_train_batch_size = arguments.per_device_eval_batch_size = group
    if getattr(arguments, "num_generations_eval", None):
        arguments.num_generations_eval = arguments.per_device_eval_batch_size = min(
            arguments.num_generations_eval, group
        )
    # A job that generates for several batches at once still does, so that its resume has completions to restore.
    if getattr(arguments, "generation_batch_size", None) or getattr(arguments, "steps_per_generation", None):
        arguments.generation_batch_size, arguments.steps_per_generation = None, MAX_BATCH


def keras_overrides(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the changes to the Keras trainer's settings that make its run a rehearsal."""
    sizes = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    changes = {"max_steps": STEPS, "logging_steps": 1, "save_strategy": "steps", "save_steps": SAVE_STEPS}
    precision = {} if _is_on_hosts() else {"bf16": False}
    return changes | precision | {name: min(settings[name], MAX_BATCH) for name in sizes}


def hold_after(step: int) -> None:
    """Block for ever if this is the step at which the rehearsal kills the attempt, to test a resume."""
    if is_on() and (int(os.environ["LAUNCH_ATTEMPT"]), step) == (HELD_ATTEMPT, HELD_STEP):
        threading.Event().wait()


def _cpu_optimizer(optimizer: str) -> str:
    needs_gpu = any(word in optimizer for word in ("paged", "8bit", "4bit", "apex", "bnb"))
    return "adamw_torch" if needs_gpu else optimizer


def prepare(trainer: Any) -> None:
    """Make a new Trainer wait at the held step, and evaluate on only a few rows."""
    import transformers

    class Hold(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            hold_after(state.global_step)

    trainer.add_callback(Hold())
    if isinstance(getattr(trainer, "reward_func_names", None), list):
        _add_varied_reward(trainer)
    rows = trainer.eval_dataset
    if hasattr(rows, "select"):
        # At least one whole batch, since `dataloader_drop_last` would leave nothing of a smaller one.
        ranks = int(os.environ.get(xla.DEVICES_VARIABLE) or os.environ.get("WORLD_SIZE", "1"))
        trainer.eval_dataset = rows.select(range(min(len(rows), max(_EVALUATED_ROWS, MAX_BATCH * ranks))))


def _add_varied_reward(trainer: Any) -> None:
    """Give a Trainer one more reward, which differs between completions.

    A random model's text usually earns one reward throughout. Nothing would be learned, so any resume would look exact.
    """

    def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(ids) % 101 / 100 for ids in completion_ids]

    # New lists, since the script may pass its own to another Trainer.
    trainer.reward_funcs = [*trainer.reward_funcs, varied]
    trainer.reward_func_names = [*trainer.reward_func_names, "rehearsal"]
    trainer.reward_processing_classes = [*trainer.reward_processing_classes, None]
    trainer.reward_weights = trainer.reward_weights.new_tensor([*trainer.reward_weights.tolist(), 1])


def patch_models(module: ModuleType) -> None:
    """Make a script load a small random model in place of each that it names, so that no weights are downloaded."""
    base = module.PreTrainedModel
    load, build = base.from_pretrained.__func__, base._from_config.__func__

    @functools.wraps(load)
    def load_small(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name_or_path = pretrained_model_name_or_path
        if "quantization_config" not in options:
            options = {name: value for name, value in options.items() if name not in _GPU_OPTIONS}
        config = options.get("config")
        _remove_flash_attention(config, options)
        if not hasattr(config, "to_dict"):
            hub = {name: options[name] for name in _HUB_LOCATION_OPTIONS if options.get(name)}
            config = cls.config_class.from_pretrained(config or name_or_path, **hub)
        if name_or_path is None or getattr(config, miniature.MARK, False):
            return load(cls, name_or_path, *args, **options)
        if hasattr(options.get("config"), "to_dict"):
            options["config"] = miniature.shrunk(config)
        options = {name: value for name, value in options.items() if name not in _HUB_OPTIONS}
        folder = _miniature_of(cls, config, bool(options.get("trust_remote_code")))
        model = load(cls, str(folder), *args, **options)
        if hasattr(model, "config"):  # with `output_loading_info` it is a pair
            # trl finds the tokenizer by this name. An adapter names its base by `model.name_or_path`, the miniature.
            model.config._name_or_path = str(name_or_path)
        return model

    def build_small(cls: Any, /, config: Any, **options: Any) -> Any:
        _remove_flash_attention(config, options)
        return build(cls, miniature.shrunk(config), **options)

    base.from_pretrained, base._from_config = classmethod(load_small), classmethod(build_small)


def _remove_flash_attention(config: Any, options: dict[str, Any]) -> None:
    """Remove a request for flash attention from the options, and from the config, where the Auto classes move it."""
    if _is_on_hosts():
        return
    if "flash" in str(options.get("attn_implementation")):
        del options["attn_implementation"]
    if "flash" in str(getattr(config, "_attn_implementation", None)):
        config._attn_implementation = None


def _miniature_of(model_class: Any, config: Any, trusts_code: bool) -> Path:
    """Return the folder of a small random model with this config's architecture, which is made once on each host.

    A separate process makes it. In a rank, ZeRO-3 would shard the model, and making it would use up random numbers.
    """
    digest = hashlib.sha256(f"{model_class.__name__} {config.to_json_string()}".encode()).hexdigest()[:16]
    folder = Path(os.environ["LAUNCH_ATTEMPT_DIR"]).parent / "miniatures" / digest
    with locks.holding(folder.with_suffix(".making")):
        if not folder.exists():
            source = folder.with_suffix(".source")
            # The task builds the class that the config names, and the script may load another.
            config = copy.deepcopy(config)
            config.architectures = [model_class.__name__]
            config.save_pretrained(source)
            request = MiniatureRequest(
                source=str(source), target=str(folder), changes={}, trust_remote_code=trusts_code
            )
            # Without podlaunch's variables, the process does not get this patch itself.
            env = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCH_")}
            env["USE_TORCH_XLA"] = "0"
            command = [sys.executable, "-P", "-m", miniature.__name__]
            subprocess.run(command, input=json.dumps(request).encode(), env=env, stdout=subprocess.DEVNULL, check=True)
    return folder
