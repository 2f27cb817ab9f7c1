"""What transformers, peft and DeepSpeed themselves make of the configs and the grid that the file in argv[1] holds."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs
from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs

asked = json.loads(Path(sys.argv[1]).read_text())


def build(fields):
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(json.loads(json.dumps(fields)))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in fields else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return kind.from_config(config)


def count(fields):
    model = build(fields)
    largest = max(sum(weight.numel() for weight in module.parameters(recurse=False)) for module in model.modules())
    total = model.num_parameters()
    with torch.device("meta"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    return [total, largest, adapted.get_nb_trainable_parameters()[0]]


def count_trained(fields, options):
    with torch.device("meta"):
        config = peft.LoraConfig(r=4, target_modules="all-linear", **options)
        return peft.get_peft_model(build(fields), config).get_nb_trainable_parameters()[0]


def estimate(total, largest, gpus, hosts, stage, optimizer, weights):
    if stage == 2:
        return estimate_zero2_model_states_mem_needs(total, gpus, hosts, optimizer)
    return estimate_zero3_model_states_mem_needs(total, largest, gpus, hosts, optimizer, weights)[:2]


counts, estimates = list(map(count, asked["configs"])), [estimate(*point) for point in asked["grid"]]
print(json.dumps([counts, estimates, [count_trained(*variant) for variant in asked["variants"]]]))
