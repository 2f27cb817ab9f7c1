"""A Trainer script under ZeRO, which takes `--local_rank` as older scripts do.

The first attempt trains every step without a break, and a rank is killed before the last one is saved. So one run shows
both an unbroken training and a resumed one.
"""

import argparse
import hashlib
import os
import signal

import deepspeed
import torch
import transformers
from kit import ATTEMPT, pause, tell

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--stage", type=int)
options = parser.parse_args()

automatic = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
zero = {"stage": options.stage, "stage3_gather_16bit_weights_on_model_save": True}
zero |= {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000, "stage3_param_persistence_threshold": 100}
args = transformers.TrainingArguments(
    "somewhere",
    max_steps=9,
    save_steps=5,  # in the middle of the second epoch
    logging_steps=1,
    learning_rate=1e-2,
    weight_decay=0.1,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    bf16=options.stage == 3,
    report_to="none",
    local_rank=options.local_rank,
    deepspeed={"zero_optimization": zero, "bf16": {"enabled": "auto"}, **automatic},
)
transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=200, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
config.attention_dropout = 0.1
rows = torch.randint(200, (32, 16), generator=torch.Generator().manual_seed(1))


class Ending(transformers.TrainerCallback):
    losses: dict[int, float] = {}

    def on_log(self, args, state, control, logs, model, **_):
        if "loss" not in logs:
            return
        self.losses[state.global_step] = logs["loss"]
        if state.global_step < state.max_steps:
            return
        assert trainer.deepspeed.zero_optimization_stage() == options.stage
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            values = torch.cat([weight.detach().float().flatten() for weight in model.parameters()])
        digest = hashlib.sha256(values.numpy().tobytes()).hexdigest()
        tell(f"trained-{ATTEMPT}-{args.process_index}", {"losses": self.losses, "weights": digest})
        if ATTEMPT == 1:
            pause("kill" if args.process_index == 1 else "never")
            os.kill(os.getpid(), signal.SIGKILL)


trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_config(config),
    args,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[Ending()],
)
trainer.train()
trainer.save_model("final")
