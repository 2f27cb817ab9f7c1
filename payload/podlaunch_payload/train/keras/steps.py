"""The compiled steps: a batch's gradients, an update, and a batch's loss."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from podlaunch_payload.train.keras import gemma
from podlaunch_payload.train.keras.batches import PADDING
from podlaunch_payload.train.keras.settings import Settings, steps_of

Batches = Iterable[tuple[Any, Any]]


def rate_after(steps_done: int, total: int, args: Settings) -> float:
    """Return the learning rate of the next step, by the same schedules as transformers."""
    warmup = 0 if args.lr_scheduler_type == "constant" else steps_of(args.warmup_steps, total)
    if steps_done < warmup:
        return args.learning_rate * steps_done / warmup
    progress = (steps_done - warmup) / max(1, total - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.learning_rate * factors.get(args.lr_scheduler_type, 1)


class Learner:
    """Runs training and evaluation steps. `state` holds all that training changes.

    `Model.fit` is not used because it would average the loss over rows, and not over a step's tokens.
    """

    def __init__(self, backbone: Any, trained: list[Any], mesh: Any, args: Settings) -> None:
        self._backbone, self._trained, self._mesh = backbone, trained, mesh
        self._recomputes = bool(args.activation_checkpointing or args.gradient_checkpointing)
        trained_ids = {id(variable) for variable in trained}
        self._frozen = [variable for variable in backbone.variables if id(variable) not in trained_ids]
        self._optimizer = keras.optimizers.AdamW(
            weight_decay=args.weight_decay,
            beta_1=args.adam_beta1,
            beta_2=args.adam_beta2,
            epsilon=args.adam_epsilon,
            global_clipnorm=args.max_grad_norm or None,
        )
        self._optimizer.build(trained)
        self.state = {"adapter": _values(trained), "optimizer": _values(self._optimizer.variables)}
        replicated = jax.NamedSharding(mesh, jax.P())
        self._totals = jax.jit(self._totals_of, out_shardings=replicated)
        self._gradients = jax.jit(self._with_gradients, out_shardings=replicated)
        self._update = jax.jit(self._updated, out_shardings=replicated)
        self._zeros = jax.jit(lambda values: (jnp.zeros(3), [*map(jnp.zeros_like, values)]), out_shardings=replicated)

    def step(self, batches: Batches, rate: float) -> tuple[float, float, int]:
        """Train one step on the batches. Return the loss, the gradients' norm, and the number of tokens read."""
        sums = self._zeros(self.state["adapter"])
        for batch in batches:
            sums = self._gradients(sums, self.state["adapter"], _values(self._frozen), *batch)
        self.state, norm = self._update(self.state, sums, rate)
        loss, labelled, tokens = sums[0].tolist()
        return loss / max(1, labelled), float(norm), int(tokens)

    def loss(self, batches: Batches) -> float:
        """Return the mean loss per labelled token."""
        totals = [self._totals(self.state["adapter"], _values(self._frozen), *batch)[1].tolist() for batch in batches]
        return float(sum(total[0] for total in totals) / max(1, sum(total[1] for total in totals)))

    def _totals_of(self, adapter: list[Any], frozen: list[Any], ids: Any, labels: Any) -> tuple[Any, Any]:
        """Return a batch's summed loss, and the array of (that loss, labelled tokens, all tokens)."""
        mapping = list(zip(self._trained + self._frozen, adapter + frozen, strict=True))
        with keras.StatelessScope(state_mapping=mapping):
            logits = gemma.logits_of(self._backbone, ids, self._mesh, self._recomputes).astype(jnp.float32)
        # A lookup would gather the vocabulary from the devices that share it.
        label_logits = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
        loss = jnp.where(labels >= 0, jax.nn.logsumexp(logits, -1) - label_logits, 0).sum()
        return loss, jnp.stack([loss, (labels >= 0).sum(), (labels != PADDING).sum()])

    def _with_gradients(self, sums: Any, *inputs: Any) -> Any:
        gradients, totals = jax.grad(self._totals_of, has_aux=True)(*inputs)
        return jax.tree.map(jnp.add, sums, (totals, gradients))

    def _updated(self, state: dict[str, Any], sums: Any, rate: float) -> Any:
        """Return the state after an optimizer step with the summed gradients, and the gradients' norm."""
        gradients = [gradient / jnp.maximum(1, sums[0][1]) for gradient in sums[1]]
        pairs = zip(self._optimizer.variables, state["optimizer"], strict=True)
        optimizer = [jnp.float32(rate) if variable.name == "learning_rate" else value for variable, value in pairs]
        adapter, optimizer = self._optimizer.stateless_apply(optimizer, gradients, state["adapter"])
        norm = jnp.sqrt(sum((gradient**2).sum() for gradient in gradients))
        return {"adapter": adapter, "optimizer": optimizer}, norm


def _values(variables: list[Any]) -> list[Any]:
    return [variable.value for variable in variables]
