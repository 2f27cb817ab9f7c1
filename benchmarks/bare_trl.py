"""`python bare_trl.py JOB` trains a job of `objectives.py` with trl alone, and writes Trainer's logs to `bare.json`.

Without an argument it makes the job's two models, with random weights, and records the Python that it ran in.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

# ChatML without a line break after the last turn, which trl would train on and podlaunch would not.
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_NAMES = {"dpo": "DPO", "kto": "KTO", "grpo": "GRPO", "distill": "Distillation"}


def make_models(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = _TEMPLATE
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    for name, width in (("student", 128), ("teacher", 256)):
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    # podlaunch's settings of the allocator are no part of its trainer, so bare trl gets them too.
    variables = {name: value for name, value in os.environ.items() if name.startswith(("MALLOC_", "THP_"))}
    (folder / "python.json").write_text(json.dumps([sys.executable, variables]))


def length(completions: list[Any], **_: object) -> list[float]:
    return [len(completion[0]["content"]) for completion in completions]


def train(job: dict[str, Any]) -> None:
    name, options = _NAMES[job["objective"]], dict[str, Any]()
    if "rewards" in job:
        options["reward_funcs"] = [length]
    if "teacher" in job:
        options["teacher_model"] = job["teacher"]
    on_cpu = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "dataloader_pin_memory": False}
    config = getattr(trl, f"{name}Config")("runs/bare", **job["args"], **on_cpu, save_total_limit=1, disable_tqdm=True)
    transformers.set_seed(config.seed)
    trainer = getattr(trl, f"{name}Trainer")(
        model=job["model"],
        args=config,
        train_dataset=datasets.Dataset.from_list(list(map(json.loads, Path(job["data"]).read_text().splitlines()))),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear"),
        **options,
    )
    trainer.train()
    Path("bare.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    if sys.argv[1:]:
        train(json.loads(Path(sys.argv[1]).read_text())["train"])
    else:
        make_models(Path(os.environ["MODELS"]))
