"""What each trainer does with each field of trl's configs: it uses the field, refuses it, or warns of no effect.

Every field of the pinned SFTConfig is in exactly one row of `TABLE`. A test fails when a new version adds a field.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Trainer = Literal["torch", "deepspeed", "xla", "keras"]


@dataclass(frozen=True)
class Rule:
    """How one trainer treats a field.

    A value in `harmless` asks for what happens anyway, so it is accepted silently.
    """

    kind: Literal["used", "refused", "no effect"]
    reason: str = ""
    harmless: tuple[Any, ...] = ()


class Group(NamedTuple):
    """Some fields, separated by spaces, and each trainer's rule for them."""

    names: str
    torch: Rule
    deepspeed: Rule
    xla: Rule
    keras: Rule


USED = Rule("used")
# `arguments.refuse_for` adds a list of the fields that Keras does use.
NOT_IN_KERAS = Rule("refused", "Keras has no such setting here. Remove it.")


def _refused(reason: str, *harmless: Any) -> Rule:
    return Rule("refused", reason, harmless)


def _no_effect(reason: str, *harmless: Any) -> Rule:
    return Rule("no effect", reason, (None, *harmless))


def _everywhere(names: str, rule: Rule) -> Group:
    return Group(names, rule, rule, rule, rule)


def _except_keras(names: str, rule: Rule) -> Group:
    return Group(names, rule, rule, rule, NOT_IN_KERAS)


def _on_xla(names: str, rule: Rule) -> Group:
    """Return a group that torch and DeepSpeed use, that XLA treats by `rule`, and that Keras refuses."""
    return Group(names, USED, USED, rule, NOT_IN_KERAS)


# podlaunch tokenizes the rows itself, so it applies these, and trl does not get them.
FOR_TOKENIZING = ("chat_template_path", "completion_only_loss", "assistant_only_loss", "dataset_text_field")

_NOT_ON_XLA = _refused("has no effect on XLA. Remove it.", None, False)
_DYNAMIC = _refused("its shapes change from step to step, and XLA would compile each anew. Remove it.", None, False)
_WITHOUT_DDP = _no_effect("this engine does not use torch's DistributedDataParallel")

TABLE = (
    # What podlaunch decides itself.
    _everywhere("output_dir", _refused("podlaunch chooses it, and collects it into runs/NAME. Remove it.")),
    _everywhere("deepspeed", _refused("set train.strategy.deepspeed instead.")),
    _everywhere("resume_from_checkpoint", _refused("use `launch resume`, or `launch run --resume-from`.")),
    _everywhere("save_total_limit", _refused("set checkpoints.keep instead.")),
    _everywhere("save_only_model", _refused("such checkpoints cannot be resumed. Remove it.")),
    _everywhere("load_best_model_at_end", _refused("hosts share no disk to load it from. Remove it.")),
    _everywhere("hub_token", _refused("it would be stored with the run. List HF_TOKEN under `secrets` instead.")),
    _except_keras("local_rank", _no_effect("the engine numbers the ranks", -1)),
    _except_keras("enable_jit_checkpoint", _no_effect("podlaunch asks for a last save itself", False)),
    _except_keras("do_train", _no_effect("a job always trains", True)),
    _except_keras("do_eval", _no_effect("a job is evaluated if it has train.data.eval")),
    _except_keras("do_predict", _no_effect("train.ask puts questions to the finished model", False)),
    # Rows and tokens.
    _everywhere(f"{' '.join(FOR_TOKENIZING)} eos_token max_length", USED),
    _except_keras("pad_token truncation_mode packing packing_strategy eval_packing", USED),
    _except_keras("dataset_kwargs", _no_effect("rows are always tokenized, cut and packed as the other fields say")),
    _except_keras("remove_unused_columns length_column_name", _no_effect("the trainer gets only token ids and labels")),
    _on_xla("dataset_num_proc", _no_effect("on XLA one process of a host prepares the rows")),
    _on_xla("shuffle_dataset", _no_effect("on XLA rows are packed in their order, and then shuffled", False)),
    _on_xla("pad_to_multiple_of", _no_effect("on XLA every row is padded to max_length", "auto")),
    _on_xla("padding_free auto_find_batch_size", _DYNAMIC),
    # Batches.
    _everywhere(
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps dataloader_drop_last "
        "num_train_epochs max_steps seed",
        USED,
    ),
    _except_keras(
        "data_seed ignore_data_skip train_sampling_strategy dataloader_in_order dataloader_multiprocessing_context "
        "dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor",
        USED,
    ),
    # The loss and the optimizer.
    _everywhere(
        "learning_rate lr_scheduler_type warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon "
        "max_grad_norm",
        USED,
    ),
    _except_keras(
        "lr_scheduler_kwargs optim_args optim_target_modules label_names label_smoothing_factor neftune_noise_alpha "
        "average_tokens_across_devices",
        USED,
    ),
    _on_xla("loss_type", _refused("on XLA the loss is nll. Remove it.", None, "nll")),
    _on_xla("router_aux_loss_coef", _refused("on XLA the loss has no term for the router. Remove it.", None, 0)),
    # The model, and how it computes.
    _everywhere("bf16 activation_checkpointing gradient_checkpointing", USED),
    _except_keras("model_init_kwargs trust_remote_code use_cache full_determinism accelerator_config debug", USED),
    _on_xla("fp16", _refused("TPUs have no fp16. Use bf16.", None, False)),
    _on_xla("use_cpu", _refused("the environment chooses the device. Use `environment: xla-cpu`.", None, False)),
    _on_xla(
        "use_liger_kernel activation_offloading torch_compile torch_compile_backend torch_compile_mode tf32 "
        "bf16_full_eval fp16_full_eval",
        _NOT_ON_XLA,
    ),
    _on_xla(
        "activation_checkpointing_kwargs gradient_checkpointing_kwargs liger_kernel_config torch_empty_cache_steps",
        _no_effect("XLA has its own kernels and its own handling of memory"),
    ),
    # Ranks.
    Group(
        "fsdp",
        USED,
        _refused("FSDP cannot go with DeepSpeed. Remove it, or use `engine: torchrun`.", None, False, ""),
        _no_effect("the XLA engines choose how to shard"),
        NOT_IN_KERAS,
    ),
    Group("fsdp_config", USED, _no_effect("train.strategy says how DeepSpeed shards"), USED, NOT_IN_KERAS),
    Group(
        "ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph",
        USED,
        _WITHOUT_DDP,
        _WITHOUT_DDP,
        NOT_IN_KERAS,
    ),
    _on_xla("ddp_backend ddp_timeout", _WITHOUT_DDP),
    _except_keras(
        "parallelism_config", _refused("Trainer takes it only as a Python object. Use a script of your own.", None)
    ),
    # Evaluating, logging and saving.
    _everywhere("eval_strategy eval_steps logging_steps save_strategy save_steps report_to", USED),
    _except_keras(
        "eval_delay eval_on_start metric_for_best_model greater_is_better save_on_each_node "
        "restore_callback_states_from_checkpoint logging_strategy logging_first_step logging_nan_inf_filter log_level "
        "log_level_replica log_on_each_node disable_tqdm skip_memory_metrics include_num_input_tokens_seen run_name "
        "project trackio_bucket_id trackio_space_id trackio_static_space_id push_to_hub hub_always_push hub_model_id "
        "hub_private_repo hub_revision hub_strategy",
        USED,
    ),
    _except_keras(
        "batch_eval_metrics eval_accumulation_steps eval_do_concat_batches eval_use_gather_object include_for_metrics "
        "prediction_loss_only",
        _no_effect("an evaluation computes the loss, and keeps no predictions"),
    ),
)
_GROUPS = {name: group for group in TABLE for name in group.names.split()}

# The fields that are refused whatever their value and whichever trainer runs, each with the reason.
RESERVED = {
    name: group.torch.reason
    for name, group in _GROUPS.items()
    if group.torch.kind == "refused" and not group.torch.harmless
}


def rule_for(name: str, value: Any, trainer: Trainer) -> Rule:
    """Return how a trainer treats an argument.

    A field that is not in the table belongs to another objective or to the user's own version of trl, and is passed on.
    """
    if name not in _GROUPS:
        return NOT_IN_KERAS if trainer == "keras" else USED
    rule: Rule = getattr(_GROUPS[name], trainer)
    return USED if value in rule.harmless else rule


def of_kind(kind: str, args: Mapping[str, Any], trainer: Trainer) -> dict[str, str]:
    """Return the arguments that the trainer treats in one way, each with the reason."""
    rules = {name: rule_for(name, value, trainer) for name, value in args.items()}
    return {name: rule.reason for name, rule in rules.items() if rule.kind == kind}


def used_by(trainer: Trainer) -> list[str]:
    return [name for name, group in _GROUPS.items() if getattr(group, trainer) == USED]
