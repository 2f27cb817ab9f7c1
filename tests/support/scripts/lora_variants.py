"""Trains each job that it is given, merges the adapter, and prints what a user of the merged model would find."""

import json
import sys
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from podlaunch_payload.train import recipe, trl_training
from podlaunch_payload.train.data import dataset
from podlaunch_payload.train.tasks import merge, reloading
from podlaunch_payload.yamlfile import Document


def describe(job):
    document = Document(job, recipe.is_text).load()
    checked = recipe.validate(document.validate(recipe.Recipe, ("train",)), document)
    output = job.with_suffix("")
    trl_training.train(checked, output, False, checked.model)
    saved = merged = output / "model"
    others = []
    if checked.is_adapter:
        merge.merge(saved, Path(checked.model), merged := output / "merged", False)
        others = [reloading.load(saved, None), peft.AutoPeftModelForCausalLM.from_pretrained(saved)]
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    (row,) = dataset.build(checked, tokenizer, None, 0)[1]
    ids, labels = (torch.tensor([row[name]]) for name in ("input_ids", "labels"))
    result = model(ids, labels=labels)
    state = json.loads(next(output.glob("checkpoint-*/trainer_state.json")).read_text())
    used = slice(len(tokenizer))
    return {
        "merged loss": result.loss.item(),
        "trained loss": next(record["eval_loss"] for record in state["log_history"] if "eval_loss" in record),
        "differences": [
            (other.eval()(ids).logits[..., used] - result.logits[..., used]).abs().max().item() for other in others
        ],
        "tokens": tokenizer.convert_ids_to_tokens(row["input_ids"]),
        "text": tokenizer.decode(row["input_ids"], skip_special_tokens=True),
        "shapes": {
            name: list(tensor.shape)
            for name, tensor in safetensors.torch.load_file(next(saved.glob("*.safetensors"))).items()
        },
        "is tied": model.get_input_embeddings().weight is model.get_output_embeddings().weight,
    }


print(json.dumps({job.stem: describe(job) for job in map(Path, sys.argv[1:])}))
