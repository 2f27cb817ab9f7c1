"""`chain_sum.py BASE EXPORTED ADAPTER...` prints how far the exported weights are from the base plus those adapters.

It also prints how far they are from the base. It uses NumPy alone, so that it shares no code with the merge.
"""

import json
import sys
from pathlib import Path

from safetensors.numpy import load_file

base, exported, *adapters = map(Path, sys.argv[1:])
first, got = (load_file(folder / "model.safetensors") for folder in (base, exported))
expected = dict(first)
for adapter in adapters:
    settings = json.loads((adapter / "adapter_config.json").read_text())
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name, down in tensors.items():
        if name.endswith(".lora_A.weight"):
            change = tensors[name.replace("lora_A", "lora_B")] @ down * settings["lora_alpha"] / settings["r"]
            weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
            expected[weight] = expected[weight] + change
assert got.keys() == expected.keys()
print(json.dumps([max(float(abs(got[name] - other[name]).max()) for name in got) for other in (expected, first)]))
