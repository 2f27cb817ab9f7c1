"""The bundled trainer on XLA. trl's own trainer changes its tensors' shapes, so XLA would keep compiling."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
import transformers
from transformers.trainer_utils import EvalLoopOutput

from podlaunch_payload.train.data.tokens import IGNORED
from podlaunch_payload.train.recipe import Recipe
from podlaunch_payload.train.xla import batches, sharding


def is_bf16(recipe: Recipe) -> bool:
    return bool(recipe.args.get("bf16", xr.device_type() == "TPU"))


def needs_autocast(recipe: Recipe) -> bool:
    """Return whether weights of 32 bits compute in bf16 only under autocast. FSDP v1 casts them itself."""
    return is_bf16(recipe) and xr.is_spmd() and not recipe.is_adapter


def loading_options(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments for from_pretrained."""
    # Trained weights keep 32 bits, and FSDP v1 takes no other. XLA has no fused attention, nor autocast for it.
    loads_bf16 = is_bf16(recipe) and recipe.is_adapter and xr.is_spmd()
    return {"dtype": torch.bfloat16 if loads_bf16 else torch.float32, "attn_implementation": "eager"}


def settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings of trl's config that override the job's own."""
    fsdp_config = dict(recipe.args.get("fsdp_config") or {})
    fsdp_config.pop("xla_fsdp_v2", None)  # the engine decides
    # Buffers hold the rotary frequencies, which bf16 would spoil.
    dtypes = {"compute_dtype": "bfloat16" if is_bf16(recipe) else "float32", "buffer_dtype": "float32"}
    fsdp_config |= {"xla": not xr.is_spmd(), "xla_fsdp_settings": dtypes | fsdp_config.get("xla_fsdp_settings", {})}
    recomputes = recipe.args.get("activation_checkpointing", recipe.args.get("gradient_checkpointing"))
    if recomputes is None:
        recomputes = xr.device_type() == "TPU"
    return {
        "use_cpu": False,
        "bf16": False,  # or accelerate would round even the optimizer's state to bf16
        "fsdp": True,
        "fsdp_config": {"xla_fsdp_grad_ckpt": recomputes} | fsdp_config,
        "activation_checkpointing": False,
        "gradient_checkpointing": None,
        "remove_unused_columns": False,
    }


def build(recipe: Recipe, model: Any, config: Any, tokenizer: Any, training: Any, evaluation: Any) -> Any:
    xm.rendezvous("podlaunch.built")  # Trainer resets the random numbers, which another device's thread may be using
    if config.packing:
        training = batches.packed(training, config.max_length, config.packing_strategy, "training")
    if evaluation is not None and (config.packing if config.eval_packing is None else config.eval_packing):
        evaluation = batches.packed(evaluation, config.max_length, config.packing_strategy, "evaluation")
    trainer = StaticTrainer(
        model=model,
        args=config,
        train_dataset=training,
        eval_dataset=evaluation,
        processing_class=tokenizer,
        data_collator=batches.Collator.of(config, tokenizer),
        compute_loss_func=functools.partial(_loss, smoothing=config.label_smoothing_factor),
    )
    trainer.autocasts = needs_autocast(recipe)
    return trainer


def _loss(outputs: Any, labels: Any, num_items_in_batch: Any, smoothing: float = 0) -> Any:
    """Return the mean loss per token. The model cannot compute it: FSDP v1 would round the token count to bf16."""
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    total = torch.nn.functional.cross_entropy(
        outputs.logits.float().flatten(0, 1), targets.flatten(), reduction="sum", label_smoothing=smoothing
    )
    return total / num_items_in_batch.clamp(min=1)


class StaticTrainer(transformers.Trainer):  # type: ignore[misc]
    """A Trainer whose tensors have the same shapes in every step."""

    autocasts = False
    sequences_per_row = 1
    control: Any

    def autocast_smart_context_manager(self, *_: Any, **__: Any) -> Any:
        return torch.autocast("xla", torch.bfloat16) if self.autocasts else contextlib.nullcontext()

    def log(self, logs: dict[str, float], *more: Any, **options: Any) -> None:
        """Add the token count to a log. It includes padding, since an exact count would wait for the device."""
        rows = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        per_step = rows * self.sequences_per_row * self.args.max_length
        counted = {"num_tokens": self.state.global_step * per_step} if "loss" in logs else {}
        super().log(logs | counted, *more, **options)

    def evaluation_loop(self, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> Any:
        """Evaluate every row exactly once. Trainer would drop the last batch, or repeat rows to fill it."""
        args, rows = self.args, self.eval_dataset
        collate = dataclasses.replace(self.data_collator, rows=args.eval_batch_size)
        by_rows = xs.ShardingSpec(xs.get_global_mesh(), (sharding.AXIS, None)) if xr.is_spmd() else None
        sums = torch.zeros((), dtype=torch.float64)
        self.model.eval()
        for start in range(0, len(rows), collate.rows * args.world_size):
            first = start + args.process_index * collate.rows
            batch = collate([rows[index] for index in range(first, min(first + collate.rows, len(rows)))])
            (batch,) = xm.send_cpu_data_to_device([batch], args.device, by_rows)
            with torch.no_grad(), self.autocast_smart_context_manager():
                sums = sums + self.evaluation_sums(batch).cpu().double()
            self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)
        metrics = {f"{metric_key_prefix}_{name}": mean for name, mean in self.evaluation_means(sums).items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(rows))

    def evaluation_sums(self, batch: dict[str, Any]) -> Any:
        """Return a batch's total loss and its count of labelled tokens, each summed over all ranks."""
        labels = batch.pop("labels")
        total = _loss(self.model(**batch), labels, torch.ones((), device=labels.device))
        local_sums = torch.stack([total, labels.ne(IGNORED).sum().float()])
        torch_xla.sync()  # the sum then is one program on every rank, whatever each had pending
        sums = xm.all_reduce(xm.REDUCE_SUM, local_sums)
        torch_xla.sync()
        return sums

    def evaluation_means(self, sums: Any) -> dict[str, float]:
        """Return the metrics of an evaluation, from the total of its batches' `evaluation_sums`."""
        return {"loss": (sums[0] / sums[1]).item()}
