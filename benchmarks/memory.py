"""`python benchmarks/memory.py` compares the plan's memory with real runs' peaks, for docs/measurements.md.

With --stack it measures that stack instead, such as an adopted host with one GPU.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from podlaunch import api

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
_GIB = 2**30


class Case(NamedTuple):
    model: str
    method: str
    batch: int
    length: int
    checkpointing: bool = False
    zero_stage: int = 0  # 0 is torchrun
    ranks: int = 1


CASES = [
    Case(SMOL, "full", 1, 128),
    Case(SMOL, "full", 4, 256),
    Case(SMOL, "full", 1, 1024, checkpointing=True),
    Case(SMOL, "lora", 1, 128),
    Case(SMOL, "lora", 2, 512),
    Case(SMOL, "lora", 2, 512, checkpointing=True),
    Case(SMOL, "qlora", 2, 256),
    Case(SMOL, "full", 1, 256, ranks=2),
    Case(SMOL, "full", 1, 256, zero_stage=2, ranks=2),
    Case(SMOL, "full", 1, 256, zero_stage=3, ranks=2),
    Case(SMOL, "lora", 2, 256, zero_stage=2, ranks=2),
    Case(GPT2, "scratch", 2, 256),
    Case(GPT2, "lora", 1, 512),
    Case(SMOL, "full", 3, 192, zero_stage=1, ranks=2),
    Case(SMOL, "lora", 8, 96),
    Case(SMOL, "qlora", 1, 768, checkpointing=True),
    Case(SMOL, "lora", 1, 384, zero_stage=3, ranks=2),
    Case(GPT2, "full", 1, 768, checkpointing=True),
]
# The estimate was fitted to the cases above, and not to these.
HELD_OUT = [
    Case(SMOL, "lora", 3, 96, zero_stage=3, ranks=2),
    Case(SMOL, "full", 2, 160, zero_stage=2, ranks=2),
    Case(GPT2, "full", 1, 192, zero_stage=1, ranks=2),
    Case(GPT2, "lora", 2, 128, zero_stage=3, ranks=2),
]


def job_of(case: Case) -> dict[str, Any]:
    args = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "max_length": case.length}
    args |= {"per_device_train_batch_size": case.batch, "activation_checkpointing": case.checkpointing}
    train = {"model": case.model, "data": "rows.jsonl", "method": case.method, "args": args}
    train |= {"strategy": {"zero_stage": case.zero_stage}} if case.zero_stage else {}
    return {"engine": "deepspeed" if case.zero_stage else "torchrun", "train": train}


def write_project() -> None:
    rows = ({"text": " ".join(f"Row {row} counts to {number}." for number in range(400))} for row in range(32))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("stacks").mkdir()
    Path("stacks/Pulumi.yaml").write_text("name: memory")
    for ranks in (1, 2):
        config = {"podlaunch:kind": "local", "podlaunch:hosts": ranks}
        Path(f"stacks/Pulumi.ranks-{ranks}.yaml").write_text(json.dumps({"config": config}))


def measure(case: Case, stack: str) -> str:
    Path("launch.yaml").write_text(json.dumps(job_of(case)))
    ended = api.wait(api.run(stack=stack).name)
    if ended.state != "succeeded":
        raise SystemExit(ended.message)
    sizing = json.loads(Path(ended.results, "sizing.json").read_text())
    api.remove(ended.name)
    planned, peak = (sizing[key]["peak_memory"] / _GIB for key in ("estimated", "measured"))
    setup = [
        f"ZeRO-{case.zero_stage}" if case.zero_stage else "torchrun",
        "1 rank" if case.ranks == 1 else f"{case.ranks} ranks",
    ]
    if case.checkpointing:
        setup.append("checkpointing")
    cells = ["GPT-2" if case.model == GPT2 else "SmolLM2-135M", case.method, ", ".join(setup)]
    cells += [f"{case.batch} x {case.length}", f"{planned:.2f}", f"{peak:.2f}", f"{planned / peak - 1:+.0%}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", help="a stack with one device, in place of local hosts")
    parser.add_argument("--held-out", action="store_true", help="only the cases that the estimate was not fitted to")
    options = parser.parse_args()
    given = options.stack
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_project()
        try:
            for case in HELD_OUT if options.held_out else CASES + HELD_OUT:
                if not given or case.ranks == 1:
                    print(measure(case, given or f"ranks-{case.ranks}"), flush=True)
        finally:
            for ranks in (1, 2):
                api.down(f"ranks-{ranks}", force=True)


if __name__ == "__main__":
    main()
