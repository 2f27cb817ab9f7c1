"""DPO over SPMD. trl's trainer reads and selects values within a step, so XLA would compile every step anew."""

import contextlib
import statistics
import types
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla
from torch.nn.functional import cross_entropy, logsigmoid

from podlaunch_payload.train import trl_training
from podlaunch_payload.train.data.tokens import IGNORED
from podlaunch_payload.train.xla import batches, sharding, trainer, workarounds

# trl's names for the figures that are logged beside the loss.
_METRICS = [
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "rewards/accuracies",
    "logps/chosen",
    "logps/rejected",
]


@dataclass(frozen=True)
class Side:
    """The chosen or the rejected answers of a batch. Each tensor has one value for each row."""

    log_probability: Any
    reward: Any  # beta times the gain in log-probability over the reference model
    tokens: Any

    @property
    def reward_per_token(self) -> Any:
        return self.reward / self.tokens.clamp(min=1)


def _robust(margin: Any, flipped: float) -> Any:
    return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)


# Each row's loss, from the chosen answers, the rejected ones and the DPOConfig. `objectives.dpo.XLA_LOSSES` names them.
LOSSES: dict[str, Callable[[Side, Side, Any], Any]] = {
    "sigmoid": lambda good, bad, _: -logsigmoid(good.reward - bad.reward),
    "sigmoid_norm": lambda good, bad, _: -logsigmoid(good.reward_per_token - bad.reward_per_token),
    "hinge": lambda good, bad, _: (1 - good.reward + bad.reward).relu(),
    "ipo": lambda good, bad, args: ((good.reward_per_token - bad.reward_per_token - 0.5) / args.beta).square(),
    "robust": lambda good, bad, args: _robust(good.reward - bad.reward, args.label_smoothing),
    "sft": lambda good, _, __: -good.log_probability.sum() / good.tokens.sum().clamp(min=1),
    "bco_pair": lambda good, bad, _: -logsigmoid(good.reward) - logsigmoid(-bad.reward),
    "apo_zero": lambda good, bad, _: (-good.reward).sigmoid() + bad.reward.sigmoid(),
    "apo_down": lambda good, bad, _: good.reward.sigmoid() + (bad.reward - good.reward).sigmoid(),
}


def build(inputs: trl_training.TrainerInputs) -> Any:
    """Return the Trainer. For `full`, it has a second, frozen model that is sharded in the same way."""
    recipe, config = inputs.recipe, inputs.config
    model = _without_dropout(trl_training.load_xla_model(recipe, config), config)
    built = PairTrainer(
        model=model,
        args=config,
        train_dataset=inputs.training,
        eval_dataset=inputs.evaluation,
        processing_class=inputs.tokenizer,
        data_collator=batches.PairCollator.of(config, inputs.tokenizer),
    )
    built.autocasts = trainer.needs_autocast(recipe)
    if not recipe.is_adapter:
        reference = trl_training.load_xla_model(recipe, config).requires_grad_(False).eval()
        workarounds.turn_cache_off(reference.config)
        no_recomputing = types.SimpleNamespace(fsdp_config=config.fsdp_config | {"xla_fsdp_grad_ckpt": False})
        built.reference = workarounds.keep_tied_weights(sharding.shard)(reference, no_recomputing, True)
    return built


def _without_dropout(model: Any, config: Any) -> Any:
    for module in model.modules():
        if config.disable_dropout and isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


class PairTrainer(trainer.StaticTrainer):
    """Trains on the batches of `batches.PairCollator`. Without a `reference`, that is the model without its adapter."""

    loss_is_scaled_for_ga = False  # the loss is a mean over one batch, so Trainer divides it by the number of batches
    sequences_per_row = 2
    reference: Any = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._unread: list[Any] = []  # each batch's means stay on the device until a log or a checkpoint needs them
        # The values for the next log. Under trl's name for them, checkpoints keep them too.
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list)}

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        sums = self._pair_sums(model, inputs)
        self._unread.append(sums.detach() / sums[0].detach())
        return sums[1] / sums[0]

    def log(self, logs: dict[str, float], *more: Any, **options: Any) -> None:
        if "loss" in logs:
            self._read_metrics()
            logs = logs | {name: statistics.fmean(values) for name, values in self._metrics["train"].items()}
            self._metrics["train"].clear()
        super().log(logs, *more, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._read_metrics()
        super()._save_checkpoint(*arguments, **options)

    def _read_metrics(self) -> None:
        for means in self._unread:
            for name, mean in zip(_METRICS, means.cpu().tolist()[2:], strict=True):
                self._metrics["train"][name].append(mean)
        self._unread.clear()

    def evaluation_sums(self, batch: dict[str, Any]) -> Any:
        sums = self._pair_sums(self.model, batch)
        torch_xla.sync()
        return sums

    def evaluation_means(self, sums: Any) -> dict[str, float]:
        return dict(zip(("loss", *_METRICS), (sums[1:] / sums[0]).tolist(), strict=True))

    def _pair_sums(self, model: Any, batch: dict[str, Any]) -> Any:
        """Return the number of a batch's rows, and the sums over them of the loss and of each of `_METRICS`."""
        args = self.args
        with torch.no_grad(), contextlib.nullcontext() if self.reference else model.disable_adapter():
            before = _log_probabilities(self.reference or model, batch)
        now, tokens = _log_probabilities(model, batch), batch["targets"].ne(IGNORED).sum(1).float()
        by_side = (values.view(-1, 2).unbind(1) for values in (now, args.beta * (now - before), tokens))
        good, bad = (Side(*values) for values in zip(*by_side, strict=True))
        weights = args.loss_weights or [1.0] * len(args.loss_type)
        loss = sum(weight * LOSSES[name](good, bad, args) for name, weight in zip(args.loss_type, weights, strict=True))
        is_row = (good.tokens > 0).float()  # the others only fill an epoch's last batch
        margin = good.reward - bad.reward
        figures = (good.reward, bad.reward, margin, (margin > 0).float(), good.log_probability, bad.log_probability)
        return torch.stack([(is_row * values).sum() for values in (is_row, loss, *map(torch.detach, figures))])


def _log_probabilities(model: Any, batch: dict[str, Any]) -> Any:
    """Return each sequence's log-probability of its scored tokens."""
    logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits.float()
    targets = batch["targets"]
    return -cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets).sum(1)
