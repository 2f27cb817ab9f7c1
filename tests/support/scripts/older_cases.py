"""Builds trainers on a tiny model in ways that every supported release accepts. As a job, it trains two stages.

In the job, PLAN maps an attempt to the stage and the step after which the last rank is killed.
"""

import json
import os
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM, Trainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

WORDS = ["<pad>", "<s>", "</s>", *map(str, range(61))]
COMMON = {
    "max_steps": 8,
    "logging_steps": 3,
    "learning_rate": 3e-3,
    "per_device_train_batch_size": 2,
    "save_total_limit": 100,
    "bf16": False,
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "report_to": "none",
}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    special["chat_template"] = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **special)


def tiny_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), attention_dropout=0.1, **sizes))


def rows_for(name, count):
    ids = torch.randint(3, 60, (count, 6), generator=torch.Generator().manual_seed(count)).tolist()
    if name == "Trainer":
        return [{"input_ids": torch.tensor(row), "labels": torch.tensor(row)} for row in ids]
    texts = [[f" {word}" for word in row] for row in ids]
    if name == "SFT":
        return datasets.Dataset.from_list([{"text": "".join(text)} for text in texts])
    return datasets.Dataset.from_list(
        [{"prompt": a + b, "chosen": c + d, "rejected": e + f} for a, b, c, d, e, f in texts]
    )


def build(name="Trainer", output_dir="out", rows=12, lora=False, scores=None, patience=None, fault=None, **settings):
    """Return a trainer. `scores` gives the metric `score` at each step, by which the best checkpoint is chosen."""
    settings, model = COMMON | settings, tiny_model()
    if scores:
        settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"} | settings
    data = {"train_dataset": rows_for(name, rows), "eval_dataset": rows_for(name, 4)}
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    if name == "Trainer":
        model = peft.get_peft_model(model, adapter) if lora else model
        args = transformers.TrainingArguments(output_dir, **{"label_names": ["labels"]} | settings)
        trainer = Trainer(model, args, **data)
    else:
        is_old = transformers.__version__.startswith("4.43")
        data |= {"tokenizer" if is_old else "processing_class": tokenizer(), "peft_config": adapter if lora else None}
        if name == "SFT":
            trainer = SFTTrainer(model, args=SFTConfig(output_dir, dataset_text_field="text", **settings), **data)
        else:
            trainer = DPOTrainer(model, None if lora else tiny_model(), args=DPOConfig(output_dir, **settings), **data)
    if scores:
        trainer.compute_metrics = lambda _: {"score": scores[trainer.state.global_step - 1]}
    if patience:
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    if fault:
        FAULTS[fault](trainer)
    return trainer


def rename_logs(trainer):
    """Imitate a release that passes the logs to callbacks under another name."""
    handler = trainer.callback_handler
    trainer.remove_callback(transformers.PrinterCallback)
    handler.on_log = lambda args, state, control, logs: handler.call_event("on_log", args, state, control, record=logs)


def change_waiting(trainer):
    """Imitate a release in which waiting for the other ranks takes an argument."""
    trainer.accelerator.wait_for_everyone = lambda group: None


def block_second_host(trainer):
    """Put a file where the second host's checkpoints are staged."""
    from podlaunch_payload.agent.layout import own_attempt

    if trainer.args.process_index == 1:
        own_attempt().sealed_step(1).parent.touch()


def fail_in_the_script(trainer):
    class Mistaken(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            print(state.no_such_field)

    trainer.add_callback(Mistaken())


FAULTS = {fault.__name__: fault for fault in (rename_logs, change_waiting, block_second_host, fail_in_the_script)}


class Faults(transformers.TrainerCallback):
    def __init__(self, stage):
        self.stage = stage

    def on_step_begin(self, args, state, control, **_):
        from kit import ATTEMPT, pause, tell

        if [self.stage, state.global_step] == json.loads(os.environ["PLAN"]).get(str(ATTEMPT)):
            pause(f"kill-{ATTEMPT}")
            if args.process_index == args.world_size - 1:
                os.kill(os.getpid(), 9)
        tell(f"trained-{ATTEMPT}-{self.stage}-{state.global_step + 1}")


if __name__ == "__main__":
    best = {"scores": [0, 9, 0, 1, 0, 1, 0], "max_steps": 7, "load_best_model_at_end": True}
    for stage, own in {"Trainer": best, "SFT": {"lora": True}}.items():
        trainer = build(stage, stage, save_steps=2, save_total_limit=1, **own)
        trainer.add_callback(Faults(stage))
        trainer.train()
        trainer.save_model(f"final-{stage}")
        total = sum(weight.double().sum().item() for weight in trainer.model.parameters())
        Path(os.environ["SIGNALS"], f"sum-{stage}-{trainer.args.process_index}").write_text(repr(total))
