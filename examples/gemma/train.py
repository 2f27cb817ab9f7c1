"""Tunes a Gemma on a text file with Google's gemma library, sharded over every device of every host."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from gemma import gm
from kauldron import kd

from podlaunch_payload.train.jax import checkpoints, metrics

parser = argparse.ArgumentParser()
for name in ("model", "weights", "tokenizer", "data"):
    parser.add_argument(f"--{name}", required=True)
for name, default in {"steps": 200, "save-steps": 50, "batch": 32, "length": 256}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--rate", type=float, default=2e-5)
args = parser.parse_args()

tokens = np.array(gm.text.Gemma3Tokenizer(path=args.tokenizer).encode(Path(args.data).read_text(), add_bos=True))
model = getattr(gm.nn, args.model)()
parameters = gm.ckpts.load_params(args.weights, text_only=True, sharding=kd.sharding.FSDPSharding())
parameters = jax.tree.map(lambda weight: weight.astype("float32"), parameters)
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, args.rate, args.steps // 10, args.steps))


def batch_of(step: int) -> jax.Array:
    """Return this host's rows of the step's batch. They depend only on the step, so a resumed run gets the same."""
    starts = np.random.default_rng(step).integers(len(tokens) - args.length, size=(args.batch, 1))
    rows = starts + np.arange(args.length + 1)
    return jax.make_array_from_callback(rows.shape, kd.sharding.FIRST_DIM, lambda own: tokens[rows[own]])


def learn(trained: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(parameters: Any) -> jax.Array:
        logits = model.apply({"params": parameters}, tokens=batch[:, :-1]).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), batch[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(trained[0])
    updates, moments = optimizer.update(gradients, trained[1], trained[0])
    return (optax.apply_updates(trained[0], updates), moments), loss


trained = (parameters, optimizer.init(parameters))
layout = kd.sharding.FSDPSharding()(trained)
done, trained = checkpoints.restore(jax.device_put(trained, layout))
learn = jax.jit(learn, donate_argnums=0, out_shardings=(layout, None))
for step in range(done + 1, args.steps + 1):
    trained, loss = learn(trained, batch_of(step))
    metrics.log(step, loss=float(loss))
    if checkpoints.must_save(step) or step % args.save_steps == 0:
        checkpoints.save(step, trained)
checkpoints.save_model(trained[0])
