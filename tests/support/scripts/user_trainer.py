"""A Trainer script that knows nothing of podlaunch. The callback is there for the test to stop it mid-epoch."""

import os
import sys

import psutil
import torch
import transformers
from kit import ATTEMPT, pause, tell

model_folder, *zero_stage = sys.argv[1:]
# A second destination for the model. A run that has one saves no checkpoints.
extra_destination = os.environ.get("SAVE_ONLY_AT_THE_END")
automatic = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
args = transformers.TrainingArguments(
    "somewhere",
    max_steps=12,
    save_strategy="no" if extra_destination else "steps",
    save_steps=5,
    save_total_limit=1,
    logging_steps=1,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    deepspeed={"zero_optimization": {"stage": int(zero_stage[0])}, **automatic} if zero_stage else None,
)
rows = torch.randint(2, 200, (32, 16), generator=torch.Generator().manual_seed(1))


class Checkpoints(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7 and ATTEMPT == 1 and os.environ.get("BREAK"):
            ours = [psutil.Process(), *psutil.Process().parents()[:2]]
            listening = [each.laddr.ip for one in ours for each in one.net_connections() if each.status == "LISTEN"]
            tell(f"paused-{args.process_index}", {"world": args.world_size, "listening": listening})
            pause()


trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(model_folder),
    args,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[Checkpoints()],
)
trainer.train()
trainer.save_model("final")
if not extra_destination:
    tell(f"kept-{args.process_index}", os.listdir("somewhere"))
if args.process_index == 0:
    transformers.AutoTokenizer.from_pretrained(model_folder).save_pretrained("final")
if extra_destination:
    trainer.save_model(extra_destination)
