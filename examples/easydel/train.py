"""Tunes a model from the Hub on a text file with EasyDeL, sharded over every device of every host."""

import argparse
from pathlib import Path
from typing import Any

import easydel as ed
import jax
import numpy as np
import optax
import transformers

from podlaunch_payload.train.jax import checkpoints, metrics

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--data", type=Path, required=True)
for name, default in {"steps": 200, "save-steps": 50, "batch": 32, "length": 256}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--rate", type=float, default=2e-5)
args = parser.parse_args()

tokens = np.array(transformers.AutoTokenizer.from_pretrained(args.model)(args.data.read_text())["input_ids"])
model = ed.AutoEasyDeLModelForCausalLM.from_pretrained(
    args.model, sharding_axis_dims=(1, -1, 1, 1, 1), config_kwargs={"attn_mechanism": "vanilla"}
)
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, args.rate, args.steps // 10, args.steps))
state = model.to_state().init_tx(optimizer)
by_rows = jax.NamedSharding(model.mesh, jax.P("fsdp"))


def batch_of(step: int) -> jax.Array:
    """Return this host's rows of the step's batch. They depend only on the step, so a resumed run gets the same."""
    starts = np.random.default_rng(step).integers(len(tokens) - args.length, size=(args.batch, 1))
    rows = starts + np.arange(args.length + 1)
    return jax.make_array_from_callback(rows.shape, by_rows, lambda own: tokens[rows[own]])


def learn(trained: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(parameters: Any) -> jax.Array:
        logits = state.merge(parameters)(input_ids=batch[:, :-1]).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(trained[0])
    updates, moments = optimizer.update(gradients, trained[1], trained[0])
    return (optax.apply_updates(trained[0], updates), moments), loss


done, trained = checkpoints.restore((state.graphstate, state.opt_state))
learn = jax.jit(learn, donate_argnums=0, out_shardings=(jax.tree.map(lambda leaf: leaf.sharding, trained), None))
with model.mesh:
    for step in range(done + 1, args.steps + 1):
        trained, loss = learn(trained, batch_of(step))
        metrics.log(step, loss=float(loss))
        if checkpoints.must_save(step) or step % args.save_steps == 0:
            checkpoints.save(step, trained)
checkpoints.save_model(trained[0].to_pure_dict())
