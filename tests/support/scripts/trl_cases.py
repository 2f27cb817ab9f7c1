"""Builds trl's stock trainers on a tiny model, as a user's script would."""

import json
import os
from pathlib import Path

import datasets
import deepspeed  # noqa: F401
import peft
import torch
import transformers
import transformers.models.llama.modeling_llama
import trl

# These are imported before the ranks are forked, so that each rank need not.
for objective in ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation"):
    getattr(trl, f"{objective}Trainer", None)

COMMON = {
    "max_steps": 7,
    "logging_steps": 3,
    "learning_rate": 3e-3,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "bf16": False,
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "report_to": "none",
}
SAMPLING = {"max_completion_length": 4}
GROUPS = SAMPLING | {"num_generations": 2}
SETTINGS = {"GRPO": GROUPS, "RLOO": GROUPS, "Distillation": SAMPLING}


def row_for(name, number):
    prompt, right, wrong = f"{number} + 1 =", f" {number + 1}", f" {number * 7}?"
    return {
        "SFT": {"prompt": prompt, "completion": right},
        "DPO": {"prompt": prompt, "chosen": right, "rejected": wrong},
        "KTO": {"prompt": prompt, "completion": right if number % 2 else wrong, "label": bool(number % 2)},
    }.get(name, {"prompt": prompt})


def data_for(name, numbers):
    """Return the rows from a file in the working folder, with a cache there that no other host has."""
    file = Path(f"rows-{numbers[0]}-{numbers[-1]}-{os.getpid()}.jsonl")
    file.write_text("".join(json.dumps(row_for(name, number)) + "\n" for number in numbers))
    return datasets.Dataset.from_json(str(file), cache_dir="datasets-cache")


def token_sum(completion_ids, **_):
    return [sum(ids) % 5 for ids in completion_ids]


def build(base, name, method="full", zero=None, rows=12, **args):
    """Return the trainer `name`. The method `continued` trains an adapter that the model already has."""
    if zero:
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        stage = {"stage": zero, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
        if zero == 3:  # the threshold keeps only the norms whole on each rank
            stage |= {"stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 100}
        args["deepspeed"] = sizes | {"zero_optimization": stage, "bf16": {"enabled": "auto"}}
    config = getattr(trl, f"{name}Config")("out", **COMMON | SETTINGS.get(name, {}) | args)
    transformers.set_seed(0)
    loading = {"dtype": torch.bfloat16 if config.bf16 else torch.float32}
    if method == "qlora":
        four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        loading |= {"quantization_config": four_bit, "device_map": {"": "cpu"}}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **loading)
    lora = {"task_type": "CAUSAL_LM", "r": 4, "lora_dropout": 0.1, "target_modules": ["q_proj", "v_proj"]}
    options = {"peft_config": peft.LoraConfig(**lora)} if method in ("lora", "qlora") else {}
    if method == "continued":
        model = peft.get_peft_model(model, peft.LoraConfig(**lora, init_lora_weights=False))
    if name in ("GRPO", "RLOO"):
        options["reward_funcs"] = token_sum
    if name == "Distillation":
        options["teacher_model"] = str(Path(base).parent / "output/wide")
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=config,
        train_dataset=data_for(name, range(rows)),
        eval_dataset=data_for(name, range(100, 104)) if config.eval_strategy != "no" else None,
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        **options,
    )
