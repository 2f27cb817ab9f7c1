"""Trains each job of a JSON file with the bundled trainer, with a bare trl script, or with both.

One process takes all cases, since starting one costs more than training. It writes every case's log to logs.json.
"""

import json
import os
import pkgutil
import sys
from pathlib import Path

from podlaunch_payload import startup

if "RANK" in os.environ:  # ranks on CPUs cannot find each other without the patches
    startup.install()

import accelerate
import datasets
import peft
import torch
import transformers
import trl

from podlaunch_payload.train import recipe, trl_training
from podlaunch_payload.yamlfile import Document

torch.distributed.destroy_process_group = lambda: None  # the next case needs the ranks too


def with_podlaunch(name, train):
    job = Path(f"{name}-{os.environ.get('RANK', '0')}.yaml").absolute()
    job.write_text(json.dumps({"train": train}))
    document = Document(job, recipe.is_text).load()
    checked = recipe.validate(document.validate(recipe.Recipe, ("train",)), document)
    trl_training.train(checked, Path(name), "strategy" in train, checked.model)


def with_trl(name, train):
    args = {"activation_checkpointing": False} | train["args"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(train["model"])
    tokenizer.chat_template = Path(args.pop("chat_template_path")).read_text()
    kind = "Distillation" if "teacher" in train else train["objective"].upper()
    own = {"teacher_model": train["teacher"]} if "teacher" in train else {}
    if "rewards" in train:
        sys.path.append(".")
        own["reward_funcs"] = [pkgutil.resolve_name(name.replace(".py:", ":")) for name in train["rewards"]]
    config = getattr(trl, f"{kind}Config")(
        name, use_cpu=True, bf16=False, model_init_kwargs={"dtype": "float32"}, **args
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    training, evaluation = (
        datasets.Dataset.from_list(list(map(json.loads, Path(train["data"][key]).read_text().splitlines())))
        for key in ("path", "eval")
    )
    getattr(trl, f"{kind}Trainer")(
        train["model"],
        args=config,
        train_dataset=training,
        eval_dataset=evaluation,
        processing_class=tokenizer,
        peft_config=adapter if train["method"] == "lora" else None,
        **own,
    ).train()


def log_of(run, name, train):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    run(name, train)
    if os.environ.get("RANK", "0") != "0":
        return None
    state = Path(name, f"checkpoint-{train['args']['max_steps']}", "trainer_state.json")
    return json.loads(state.read_text())["log_history"]


TRAINERS = {"podlaunch": with_podlaunch, "trl": with_trl}
logs = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    print("case", name, flush=True)
    logs[name] = {key: log_of(TRAINERS[key], f"{name}-{key}", case["train"]) for key in case["trainers"]}
if os.environ.get("RANK", "0") == "0":
    Path("logs.json").write_text(json.dumps(logs))
