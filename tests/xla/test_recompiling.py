"""The warning about a script for which XLA keeps compiling."""

import platform
import re

import pytest

from support.training import QUICK, source_of, use_one_host
from support.waiting import wait_for

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(1200),
    pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="torch_xla's platform"),
]

PACKING = """
import datasets, tokenizers, transformers, trl

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "end": 2}))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=3)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
rows = datasets.Dataset.from_list([{"input_ids": [0, 1] * half} for half in range(17, 29)])
padding = int(os.environ["PAD"]) if "PAD" in os.environ else None
options = dict(per_device_train_batch_size=1, max_steps=12, save_strategy="no", bf16=False, optim="sgd")
options["learning_rate"] = 0.1
config = trl.SFTConfig("out", packing=True, max_length=64, pad_to_multiple_of=padding, **options)
before = model.model.layers[0].mlp.up_proj.weight.detach().clone()
trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train()
if padding:  # trl recomputes the layers' activations, and their gradients must still arrive
    tell("learned", not before.equal(model.model.layers[0].mlp.up_proj.weight.cpu()))
"""
LOOPS = """
import torch, torch_xla
import torch_xla.debug.metrics as metrics

def train(steps, rows_of=lambda step: 4, loss_of=lambda out, step: out.sum(), evaluates=False):
    model = torch.nn.Linear(2, 32).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        loss_of(model(torch.ones(rows_of(step), 2).to("xla")), step).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        if evaluates and step == 5:
            with torch.no_grad():
                for rows in range(5, 17):
                    model(torch.ones(rows, 2).to("xla")).cpu()

train(16, rows_of=lambda step: 3 if step % 8 == 7 else 4, evaluates=True)
for rows in range(20, 26):
    train(3, rows_of=lambda step: rows)
tell("early", list(Path(os.environ["LAUNCH_ATTEMPT_DIR"]).glob("warnings/*")) != [])
reads = lambda: metrics.metric_data("TransferFromDeviceTime")[0]
before = reads()
train(14, loss_of=lambda out, step: out[:, : step + 1].sum())
tell("reads", reads() - before)
"""


def start(launch, source, engine, **env):
    use_one_host(launch)
    code = f"{source_of()}\nfrom pathlib import Path\n{source}\ntell('trained', True)\npause()"
    launch.job(code, engine=engine, environment=None, env=QUICK | env)
    launch("run", "-d")


def warnings_while_it_runs(launch):
    def has_come():
        assert launch.progress()["state"] != "failed", launch("logs").stdout
        return (launch.signals / "trained").exists() and any(
            "XLA" in each["message"] for each in launch.events("warning")
        )

    wait_for(has_come, "the warning", seconds=600)
    status = launch.json("status", "r")
    assert status["state"] == "running"
    return [warning for warning in status["warnings"] if "XLA" in warning]


def test_packing_with_trl_gets_one_warning_with_the_shapes(launch):
    start(launch, PACKING, "xla-spmd", CPU_NUM_DEVICES="1")
    (warning,) = warnings_while_it_runs(launch)
    shapes = re.search(r"input_ids \[1, (\d+)\] then \[1, (\d+)\] then", warning)
    assert shapes and shapes[1] != shapes[2] and "pad_to_multiple_of" in warning
    launch("stop", "--force")


def test_a_plain_loop_is_warned_only_when_its_steps_keep_compiling_and_no_tensor_is_read(launch):
    start(launch, LOOPS, "xla-spawn")
    (warning,) = warnings_while_it_runs(launch)
    assert "in 10 of the last 10 steps" in warning and "No input of the model changed its shape." in warning
    assert (launch.heard("early"), launch.heard("reads")) == (False, 0)
    launch("stop", "--force")


@pytest.mark.long
def test_the_warnings_advice_ends_the_compiling(launch):
    use_one_host(launch)
    launch.job(source_of() + PACKING, engine="xla-spawn", environment=None, env=QUICK | {"PAD": "64"})
    assert "keeps compiling" not in launch("run").stderr
    assert launch.metrics()[-1]["step"] == 12 and launch.heard("learned")
