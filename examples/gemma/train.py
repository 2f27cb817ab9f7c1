"""Tunes a Gemma on a text file with Google's gemma library and Kauldron's Trainer, sharded over every device."""

import argparse
import os
from pathlib import Path

import numpy as np
import optax
from gemma import gm
from kauldron import kd

parser = argparse.ArgumentParser()
for name in ("model", "weights", "tokenizer", "data"):
    parser.add_argument(f"--{name}", required=True)
for name, default in {"steps": 200, "save-steps": 50, "batch": 32, "length": 256}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--rate", type=float, default=2e-5)
args = parser.parse_args()

tokens = np.array(gm.text.Gemma3Tokenizer(path=args.tokenizer).encode(Path(args.data).read_text(), add_bos=True))
starts = np.random.default_rng(0).integers(len(tokens) - args.length, size=args.steps * args.batch)
windows = [tokens[start : start + args.length + 1] for start in starts]
architecture = getattr(gm.nn, args.model)
without_images = {"text_only": True} if hasattr(architecture, "text_only") else {}
schedule = optax.warmup_cosine_decay_schedule(0, args.rate, args.steps // 10, args.steps)

trainer = kd.train.Trainer(
    workdir=Path("workdir").absolute(),  # the trainer resumes from the newest save that it finds there
    train_ds=kd.data.py.DataSource(
        [{"input": window[:-1], "target": window[1:, None]} for window in windows],
        shuffle=False,
        batch_size=args.batch,
        num_workers=0,
    ),
    model=architecture(tokens="batch.input", dtype=np.float32, **without_images),  # bfloat16 loses small updates
    init_transform=gm.ckpts.LoadCheckpoint(args.weights),
    sharding=kd.sharding.ShardingStrategy(params=kd.sharding.FSDPSharding(), opt_state=kd.sharding.FSDPSharding()),
    train_losses={"text": kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="preds.logits", labels="batch.target")},
    optimizer=optax.adamw(schedule),
    schedules={"learning_rate": schedule},
    num_train_steps=args.steps,
    log_metrics_every=1,
    checkpointer=kd.ckpts.Checkpointer(save_interval_steps=args.save_steps, never_save_step_zero=True),
)
state, _ = trainer.train()
model = Path(os.environ.get("LAUNCH_OUTPUT_DIR", "."), "model").absolute()
gm.ckpts.save_params(state.params, model, wait_until_finished=True)
