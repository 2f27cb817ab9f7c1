"""Trains the stages that its arguments name, one after another, and knows nothing of podlaunch.

PLAN maps an attempt to the stage and the step after which the last rank is killed.
"""

import json
import os
import sys

import torch
import transformers
from kit import ATTEMPT, tell

base, *stages = sys.argv[1:]
kill_at = json.loads(os.environ.get("PLAN", "{}")).get(str(ATTEMPT))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 200, (20, 8), generator=torch.manual_seed(1))]


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if [stage, state.global_step] == kill_at and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), 9)
        tell(f"trained-{ATTEMPT}-{stage}-{state.global_step + 1}")


def trainer_of(model, output_dir, **settings):
    common = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    args = transformers.TrainingArguments(output_dir, **common | settings, disable_tqdm=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(model, attention_dropout=0.1)
    return transformers.Trainer(model, args, train_dataset=rows[:16], eval_dataset=rows[16:], callbacks=[Faults()])


for stage in stages:
    if stage == "first":  # its earliest checkpoint is its best
        best = {"load_best_model_at_end": True, "metric_for_best_model": "age", "greater_is_better": False}
        trainer = trainer_of(base, "one", learning_rate=2e-2, eval_strategy="steps", eval_steps=2, **best)
        trainer.compute_metrics = lambda _, trainer=trainer: {"age": trainer.state.global_step}
    elif stage == "second":
        trainer = trainer_of("one/final", "two", learning_rate=1e-3)
    trainer.train(resume_from_checkpoint=os.environ.get("LAUNCH_RESUME_FROM"))  # "again" is the same Trainer
    trainer.save_model(f"{trainer.args.output_dir}/final")
    trainer.accelerator.wait_for_everyone()
