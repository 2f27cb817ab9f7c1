"""Adapts an Axolotl config to the run, and collects the model that Axolotl saves without its Trainer.

Loaded while Axolotl is being imported, so nothing here imports it at the top.
"""

import fnmatch
import functools
import os
from pathlib import Path
from typing import Any

from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.layout import AttemptFolder, own_attempt
from podlaunch_payload.agent.modelcheck import WEIGHT_FILES
from podlaunch_payload.agent.results import MODEL_FILES
from podlaunch_payload.errors import InputError
from podlaunch_payload.startup import guard
from podlaunch_payload.train import rescaling
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG
from podlaunch_payload.train.patches import rehearsal

_ADAPTING = "its Axolotl config being adapted to the hosts"
_DEFAULT_SEED, _DEFAULT_PREPARED_PATH = 42, "last_run_prepared"
_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # fixed by the standard for CACHEDIR.TAG
# Axolotl turns these on unless the config mentions one. They are written in Triton, which needs a GPU.
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
# Settings that make Axolotl itself upload something, whatever its Trainer's arguments say.
_PUBLISHING = (
    *("hub_model_id", "push_dataset_to_hub", "wandb_project", "use_wandb", "use_mlflow", "mlflow_experiment_name"),
    *("use_comet", "comet_project_name", "use_trackio", "trackio_project_name"),
)
_ATTENTION_FLAGS = ("flash_attention", "flex_attention", "sage_attention", "xformers_attention", "sdp_attention")
_NEEDING_GPUS = (
    *("tf32", "fp8", "bfloat16", "float16", "torch_compile", "activation_offloading", "fused_attn_kernel"),
    *("fsdp", "fsdp_config", "fsdp_version", "context_parallel_size", "tensor_parallel_size", "dp_shard_size"),
    *("dp_replicate_size", "eager_attention", *_ATTENTION_FLAGS, *_LORA_KERNELS),
)
_KERNEL_PLUGINS = tuple(f"axolotl.integrations.{name}." for name in ("liger", "cut_cross_entropy", "kernels"))


def patch_config(module: Any) -> None:
    """Make `load_cfg` adapt a config to the run: as it was written, and again once Axolotl has filled it in."""
    prepare_plugins, normalize = module.prepare_plugins, module.normalize_config

    # This is the first thing that `load_cfg` does with a config that has the command line's overrides.
    @functools.wraps(prepare_plugins)
    def adapt_then_prepare_plugins(cfg: Any) -> Any:
        if rehearsal.is_on():
            _shorten(cfg)
        with guard.bookkeeping("axolotl", _ADAPTING):
            if _is_on_cpus():
                _use_defaults_for_cpus(cfg)
            _keep_global_batch(cfg)
        return prepare_plugins(cfg)

    @functools.wraps(normalize)
    def normalize_then_adapt(cfg: Any) -> None:
        normalize(cfg)
        with guard.bookkeeping("axolotl", _ADAPTING):
            _adapt_filled_in(cfg)

    module.prepare_plugins = adapt_then_prepare_plugins
    module.normalize_config = normalize_then_adapt


def _adapt_filled_in(cfg: Any) -> None:
    import transformers

    # Axolotl seeds only when it makes the Trainer. By then it has packed shuffled rows to count the run's steps, so a
    # restart could get another number of steps, and so other learning rates.
    transformers.set_seed(_DEFAULT_SEED if cfg.seed is None else cfg.seed)
    if cfg.device == "cpu":
        cfg.device_map = {"": "cpu"}  # with several ranks, Axolotl names a GPU whether or not there is one
    if folder := own_attempt():
        _name_checkpoint(cfg, folder)
        _gather_final_model(cfg)
        _mark_as_cache(Path(cfg.dataset_prepared_path or _DEFAULT_PREPARED_PATH), Path(cfg.output_dir or "."))


def _is_on_cpus() -> bool:
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") == ""


def _shorten(cfg: Any) -> None:
    """Change a config to that of a rehearsal: nothing is published, and on CPUs nothing needs a GPU."""
    for name in _PUBLISHING:
        cfg.pop(name, None)
    cfg.pop("loss_watchdog_threshold", None)  # a random model's loss is above it
    # The Trainer's arguments get the same limit, but Axolotl also gives this one straight to DeepSpeed.
    if cfg.gradient_accumulation_steps:
        cfg.gradient_accumulation_steps = min(cfg.gradient_accumulation_steps, rehearsal.MAX_BATCH)
    if rehearsal.ON_HOSTS_VARIABLE in os.environ:
        return
    for name in _NEEDING_GPUS:
        cfg.pop(name, None)
    cfg.update(bf16=False, fp16=False, attn_implementation="sdpa")
    cfg.plugins = [plugin for plugin in cfg.plugins or () if not plugin.startswith(_KERNEL_PLUGINS)]


def _use_defaults_for_cpus(cfg: Any) -> None:
    """Replace those of Axolotl's defaults that need a GPU."""
    if cfg.get("bf16", "auto") == "auto":  # without a GPU it would mean fp16, in which Adam's updates underflow
        cfg.bf16 = False
    for name in _LORA_KERNELS:
        cfg[name] = cfg[name] or False


def _keep_global_batch(cfg: Any) -> None:
    """Rescale the batch if the run has moved to another number of ranks.

    Rescaling the Trainer's arguments would be too late, since Axolotl counts the run's steps from the config's batch.
    """
    first_ranks = int(os.environ.pop(rescaling.FIRST_RANKS_VARIABLE, "0"))  # taken out, so that it is applied once
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if first_ranks and first_ranks != ranks:
        batch = cfg.micro_batch_size or 1
        accumulation = cfg.gradient_accumulation_steps or (cfg.pop("batch_size", None) or batch) // batch
        sizes = rescaling.rescale(batch, accumulation, first_ranks, ranks)
        cfg.micro_batch_size, cfg.gradient_accumulation_steps = sizes


def _name_checkpoint(cfg: Any, folder: AttemptFolder) -> None:
    """Tell Axolotl of the checkpoint that its Trainer will be given, from which it restores its counts and ReLoRA."""
    checkpoint = os.environ.get("LAUNCH_RESUME_FROM")
    if checkpoint and not hardlinks.finished_stages(folder).stages:  # the variable is the first stage's
        cfg.resume_from_checkpoint = checkpoint


def _gather_final_model(cfg: Any) -> None:
    """Have FSDP gather the final model on several hosts. Axolotl would merge the shards from one host's disk."""
    if not cfg.fsdp_config or os.environ.get("LAUNCH_NUM_WORKERS", "1") == "1":
        return
    if cfg.fsdp_config.final_state_dict_type == "SHARDED_STATE_DICT":
        raise InputError(
            "fsdp_config.final_state_dict_type: Axolotl merges a sharded model from one disk, and these hosts share "
            "none. Remove the setting, or use FULL_STATE_DICT."
        )
    cfg.fsdp_config.final_state_dict_type = cfg.fsdp_config.final_state_dict_type or "FULL_STATE_DICT"


def _mark_as_cache(prepared: Path, output: Path) -> None:
    """Keep the tokenized data out of the run's results, unless its folder holds something else, or is going to."""
    if not prepared.exists() and not output.resolve().is_relative_to(prepared.resolve()):
        prepared.mkdir(parents=True, exist_ok=True)
        (prepared / "CACHEDIR.TAG").write_text(_CACHE_TAG)


def patch_training(module: Any) -> None:
    """Make the model that `train` leaves in `output_dir` the run's model."""
    train = module.train

    @functools.wraps(train)
    def train_and_record(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        result = train(cfg, *args, **kwargs)
        if folder := own_attempt():
            with guard.bookkeeping("axolotl", "its saved model becoming model/"):
                _, _, trainer = result
                _record_model(trainer, folder)
        return result

    module.train = train_and_record


def _record_model(trainer: Any, folder: AttemptFolder) -> None:
    from podlaunch_payload.train.patches import model_copies, stages
    from podlaunch_payload.train.patches.trainer import record_saved_model

    destination = stages.absolute(trainer.args.output_dir, folder)
    if trainer.args.should_save:
        if any(path for pattern in WEIGHT_FILES for path in destination.glob(pattern)):
            _set_other_config_aside(destination)
            record_saved_model(trainer, destination, folder)
    elif trainer.is_local_process_zero():
        model_copies.save_on_this_host(trainer, destination, folder)
        # Every host writes the tokenizer, the config and any adapter, and one copy of those is enough.
        stamps = hardlinks.stamps_of(destination)
        top_level = [path for path in stamps if "/" not in path]
        copies = {path: stamps[path] for pattern in MODEL_FILES for path in fnmatch.filter(top_level, pattern)}
        hardlinks.remember_copies(folder, destination, copies)


def _set_other_config_aside(saved: Path) -> None:
    """Rename the config that does not describe the saved weights, so that it goes into `output/`.

    Axolotl writes both a model's config and an adapter's. `from_pretrained` then looks for both kinds of weights.
    """
    other = saved / ("config.json" if any(saved.glob("adapter_model*")) else ADAPTER_CONFIG)
    if other.exists():
        other.rename(saved / f"initial_{other.name}")


def skip_gpu_check_on_cpus(module: Any) -> None:
    """Keep Axolotl from asking whether two GPUs reach each other, which raises with several ranks and no GPU."""
    if _is_on_cpus():
        module.check_cuda_p2p_support = lambda: True
