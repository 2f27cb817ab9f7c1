"""What each trainer does with each field of trl's configs: it uses the field, refuses it, or warns of no effect.

Every field of the pinned SFTConfig is in exactly one row of `TABLE`. Another objective adds rows for its own fields, in
its `field_rules`. A test fails when a new version of trl adds a field that has no rule.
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


def refused(reason: str, *harmless: Any) -> Rule:
    return Rule("refused", reason, harmless)


def no_effect(reason: str, *harmless: Any) -> Rule:
    return Rule("no effect", reason, (None, *harmless))


def everywhere(names: str, rule: Rule) -> Group:
    return Group(names, rule, rule, rule, rule)


def except_keras(names: str, rule: Rule) -> Group:
    return Group(names, rule, rule, rule, NOT_IN_KERAS)


def on_xla(names: str, rule: Rule) -> Group:
    """Return a group that torch and DeepSpeed use, that XLA treats by `rule`, and that Keras refuses."""
    return Group(names, USED, USED, rule, NOT_IN_KERAS)


# podlaunch tokenizes the rows itself, so it applies these, and trl does not get them.
FOR_TOKENIZING = ("chat_template_path", "completion_only_loss", "assistant_only_loss", "dataset_text_field")

_NOT_ON_XLA = refused("has no effect on XLA. Remove it.", None, False)
_DYNAMIC = refused("its shapes change from step to step, and XLA would compile each anew. Remove it.", None, False)
_WITHOUT_DDP = no_effect("this engine does not use torch's DistributedDataParallel")

TABLE = (
    # What podlaunch decides itself.
    everywhere("output_dir", refused("podlaunch chooses it, and collects it into runs/NAME. Remove it.")),
    everywhere("deepspeed", refused("set train.strategy.deepspeed instead.")),
    everywhere("resume_from_checkpoint", refused("use `launch resume`, or `launch run --resume-from`.")),
    everywhere("save_total_limit", refused("set checkpoints.keep instead.")),
    everywhere("save_only_model", refused("such checkpoints cannot be resumed. Remove it.")),
    everywhere("load_best_model_at_end", refused("hosts share no disk to load it from. Remove it.")),
    everywhere("hub_token", refused("it would be stored with the run. List HF_TOKEN under `secrets` instead.")),
    except_keras("local_rank", no_effect("the engine numbers the ranks", -1)),
    except_keras("enable_jit_checkpoint", no_effect("podlaunch asks for a last save itself", False)),
    except_keras("do_train", no_effect("a job always trains", True)),
    except_keras("do_eval", no_effect("a job is evaluated if it has train.data.eval")),
    except_keras("do_predict", no_effect("train.ask puts questions to the finished model", False)),
    # Rows and tokens.
    everywhere(f"{' '.join(FOR_TOKENIZING)} eos_token max_length", USED),
    except_keras("pad_token truncation_mode packing packing_strategy eval_packing", USED),
    except_keras("dataset_kwargs", no_effect("rows are always tokenized, cut and packed as the other fields say")),
    except_keras("remove_unused_columns length_column_name", no_effect("the trainer gets only token ids and labels")),
    on_xla("dataset_num_proc", no_effect("on XLA one process of a host prepares the rows")),
    on_xla("shuffle_dataset", no_effect("on XLA rows are packed in their order, and then shuffled", False)),
    on_xla("pad_to_multiple_of", no_effect("on XLA every row is padded to max_length", "auto")),
    on_xla("padding_free auto_find_batch_size", _DYNAMIC),
    # Batches.
    everywhere(
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps dataloader_drop_last "
        "num_train_epochs max_steps seed",
        USED,
    ),
    except_keras(
        "data_seed ignore_data_skip train_sampling_strategy dataloader_in_order dataloader_multiprocessing_context "
        "dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor",
        USED,
    ),
    # The loss and the optimizer.
    everywhere(
        "learning_rate lr_scheduler_type warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon "
        "max_grad_norm",
        USED,
    ),
    except_keras(
        "lr_scheduler_kwargs optim_args optim_target_modules label_names label_smoothing_factor neftune_noise_alpha "
        "average_tokens_across_devices",
        USED,
    ),
    on_xla("loss_type", refused("on XLA the loss is nll. Remove it.", None, "nll")),
    on_xla("router_aux_loss_coef", refused("on XLA the loss has no term for the router. Remove it.", None, 0)),
    # The model, and how it computes.
    everywhere("bf16 activation_checkpointing gradient_checkpointing", USED),
    except_keras("model_init_kwargs trust_remote_code use_cache full_determinism accelerator_config debug", USED),
    on_xla("fp16", refused("TPUs have no fp16. Use bf16.", None, False)),
    on_xla("use_cpu", refused("the environment chooses the device. Use `environment: xla-cpu`.", None, False)),
    on_xla(
        "use_liger_kernel activation_offloading torch_compile torch_compile_backend torch_compile_mode tf32 "
        "bf16_full_eval fp16_full_eval",
        _NOT_ON_XLA,
    ),
    on_xla(
        "activation_checkpointing_kwargs gradient_checkpointing_kwargs liger_kernel_config torch_empty_cache_steps",
        no_effect("XLA has its own kernels and its own handling of memory"),
    ),
    # Ranks.
    Group(
        "fsdp",
        USED,
        refused("FSDP cannot go with DeepSpeed. Remove it, or use `engine: torchrun`.", None, False, ""),
        no_effect("the XLA engines choose how to shard"),
        NOT_IN_KERAS,
    ),
    Group("fsdp_config", USED, no_effect("train.strategy says how DeepSpeed shards"), USED, NOT_IN_KERAS),
    Group(
        "ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph",
        USED,
        _WITHOUT_DDP,
        _WITHOUT_DDP,
        NOT_IN_KERAS,
    ),
    on_xla("ddp_backend ddp_timeout", _WITHOUT_DDP),
    except_keras(
        "parallelism_config", refused("Trainer takes it only as a Python object. Use a script of your own.", None)
    ),
    # Evaluating, logging and saving.
    everywhere("eval_strategy eval_steps logging_steps save_strategy save_steps report_to", USED),
    except_keras(
        "eval_delay eval_on_start metric_for_best_model greater_is_better save_on_each_node "
        "restore_callback_states_from_checkpoint logging_strategy logging_first_step logging_nan_inf_filter log_level "
        "log_level_replica log_on_each_node disable_tqdm skip_memory_metrics include_num_input_tokens_seen run_name "
        "project trackio_bucket_id trackio_space_id trackio_static_space_id push_to_hub hub_always_push hub_model_id "
        "hub_private_repo hub_revision hub_strategy",
        USED,
    ),
    except_keras(
        "batch_eval_metrics eval_accumulation_steps eval_do_concat_batches eval_use_gather_object include_for_metrics "
        "prediction_loss_only",
        no_effect("an evaluation computes the loss, and keeps no predictions"),
    ),
)

# The fields that are refused whatever their value and whichever trainer runs, each with the reason.
RESERVED = {
    name: group.torch.reason
    for group in TABLE
    for name in group.names.split()
    if group.torch.kind == "refused" and not group.torch.harmless
}


class Rules:
    """The rules for one objective's fields: those of `TABLE`, and its own groups, which take precedence."""

    def __init__(self, *own: Group) -> None:
        self.groups = {name: group for group in (*TABLE, *own) for name in group.names.split()}

    def rule_for(self, name: str, value: Any, trainer: Trainer) -> Rule:
        """Return how a trainer treats an argument.

        A field without a rule belongs to the user's own version of trl, and is passed on.
        """
        if name not in self.groups:
            return NOT_IN_KERAS if trainer == "keras" else USED
        rule: Rule = getattr(self.groups[name], trainer)
        is_harmless = value in rule.harmless or (
            isinstance(value, list) and all(map(rule.harmless.__contains__, value))
        )
        return USED if is_harmless else rule

    def of_kind(self, kind: str, args: Mapping[str, Any], trainer: Trainer) -> dict[str, str]:
        """Return the arguments that the trainer treats in one way, each with the reason."""
        rules = {name: self.rule_for(name, value, trainer) for name, value in args.items()}
        return {name: rule.reason for name, rule in rules.items() if rule.kind == kind}

    def used_by(self, trainer: Trainer) -> list[str]:
        return [name for name, group in self.groups.items() if getattr(group, trainer) == USED]
