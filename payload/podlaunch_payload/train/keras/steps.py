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
    """As transformers has it."""
    warmup = 0 if args.lr_scheduler_type == "constant" else steps_of(args.warmup_steps, total)
    if steps_done < warmup:
        return args.learning_rate * steps_done / warmup
    through = (steps_done - warmup) / max(1, total - warmup)
    shares = {"linear": 1 - through, "cosine": (1 + math.cos(math.pi * through)) / 2}
    return args.learning_rate * shares.get(args.lr_scheduler_type, 1)


class Learner:
    """`state` is all that training changes. `Model.fit` would average over rows, and not over a step's tokens."""

    def __init__(self, backbone: Any, trained: list[Any], mesh: Any, args: Settings) -> None:
        self._backbone, self._trained, self._mesh = backbone, trained, mesh
        self._recomputes = bool(args.activation_checkpointing or args.gradient_checkpointing)
        is_trained = {id(variable) for variable in trained}
        self._frozen = [variable for variable in backbone.variables if id(variable) not in is_trained]
        self._optimizer = keras.optimizers.AdamW(
            weight_decay=args.weight_decay,
            beta_1=args.adam_beta1,
            beta_2=args.adam_beta2,
            epsilon=args.adam_epsilon,
            global_clipnorm=args.max_grad_norm or None,
        )
        self._optimizer.build(trained)
        self.state = {"adapter": _values(trained), "optimizer": _values(self._optimizer.variables)}
        whole = jax.NamedSharding(mesh, jax.P())
        self._totals = jax.jit(self._totals_of, out_shardings=whole)
        self._gradients = jax.jit(self._with_gradients, out_shardings=whole)
        self._update = jax.jit(self._updated, out_shardings=whole)
        self._zeros = jax.jit(lambda values: (jnp.zeros(3), [*map(jnp.zeros_like, values)]), out_shardings=whole)

    def step(self, batches: Batches, rate: float) -> tuple[float, float, int]:
        """The loss, the gradients' norm, and the tokens that were read."""
        sums = self._zeros(self.state["adapter"])
        for batch in batches:
            sums = self._gradients(sums, self.state["adapter"], _values(self._frozen), *batch)
        self.state, norm = self._update(self.state, sums, rate)
        loss, trained, tokens = sums[0].tolist()
        return loss / max(1, trained), float(norm), int(tokens)

    def loss(self, batches: Batches) -> float:
        totals = [self._totals(self.state["adapter"], _values(self._frozen), *batch)[1].tolist() for batch in batches]
        return float(sum(each[0] for each in totals) / max(1, sum(each[1] for each in totals)))

    def _totals_of(self, adapter: list[Any], frozen: list[Any], ids: Any, labels: Any) -> tuple[Any, Any]:
        mapping = list(zip(self._trained + self._frozen, adapter + frozen, strict=True))
        with keras.StatelessScope(state_mapping=mapping):
            logits = gemma.logits_of(self._backbone, ids, self._mesh, self._recomputes).astype(jnp.float32)
        # A lookup would gather the vocabulary from the devices that share it.
        right = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
        loss = jnp.where(labels >= 0, jax.nn.logsumexp(logits, -1) - right, 0).sum()
        return loss, jnp.stack([loss, (labels >= 0).sum(), (labels != PADDING).sum()])

    def _with_gradients(self, sums: Any, *inputs: Any) -> Any:
        gradients, totals = jax.grad(self._totals_of, has_aux=True)(*inputs)
        return jax.tree.map(jnp.add, sums, (totals, gradients))

    def _updated(self, state: dict[str, Any], sums: Any, rate: float) -> Any:
        gradients = [gradient / jnp.maximum(1, sums[0][1]) for gradient in sums[1]]
        pairs = zip(self._optimizer.variables, state["optimizer"], strict=True)
        own = [jnp.float32(rate) if variable.name == "learning_rate" else value for variable, value in pairs]
        adapter, own = self._optimizer.stateless_apply(own, gradients, state["adapter"])
        return {"adapter": adapter, "optimizer": own}, jnp.sqrt(sum((each**2).sum() for each in gradients))


def _values(variables: list[Any]) -> list[Any]:
    return [variable.value for variable in variables]
