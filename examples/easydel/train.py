"""Tunes a model from the Hub on a text file with EasyDeL's Trainer, sharded over every device of every host."""

import argparse
import os
from pathlib import Path

import datasets
import easydel as ed
import numpy as np
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--data", type=Path, required=True)
for name, default in {"steps": 200, "save-steps": 50, "batch": 32, "length": 256}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--rate", type=float, default=2e-5)
args = parser.parse_args()

tokens = np.array(transformers.AutoTokenizer.from_pretrained(args.model)(args.data.read_text())["input_ids"])
starts = np.random.default_rng(0).integers(len(tokens) - args.length, size=(args.steps * args.batch, 1))
rows = tokens[starts + np.arange(args.length)]

trainer = ed.Trainer(
    model=ed.AutoEasyDeLModelForCausalLM.from_pretrained(
        args.model, sharding_axis_dims=(1, -1, 1, 1, 1), config_kwargs={"attn_mechanism": "vanilla"}
    ),
    dataset_train=datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": np.ones_like(rows)}),
    arguments=ed.TrainingArguments(
        save_directory="checkpoints",  # the trainer resumes from the newest save that it finds there
        save_steps=args.save_steps,
        save_total_limit=2,
        num_train_epochs=1,
        total_batch_size=args.batch,
        max_length=args.length,
        learning_rate=args.rate,
        learning_rate_end=0.0,
        scheduler=ed.EasyDeLSchedulers.COSINE,
        warmup_steps=args.steps // 10,
        log_steps=1,
        use_wandb=False,
    ),
)
trainer.train().state.model.save_pretrained(Path(os.environ.get("LAUNCH_OUTPUT_DIR", "."), "model").absolute())
