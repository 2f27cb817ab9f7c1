"""Holds podlaunch's reading of a DeepSpeed file to the real DeepSpeed and Trainer."""

import json

import pytest

from podlaunch_payload.train.dsconfig import checking, reading
from podlaunch_payload.train.dsconfig.table import TABLE_FILE, table
from support.project import SCRIPTS
from support.training import weights

pytestmark = [pytest.mark.timeout(1800), pytest.mark.heavy]
VALUES = (True, False, 0, -1, 3, 0.5, 2e8, "3", "true", "cpu", {"device": "cpu"}, {"colour": 1})
# Their sections have rules among their own keys, which podlaunch leaves to DeepSpeed.
UNCHECKED = ("reflow", "zenflow", "leaf_module")


def test_the_table_is_that_of_the_installed_deepspeed(tiny):
    assert tiny.run("-m", "podlaunch_payload.train.dsconfig.table").stdout.endswith(TABLE_FILE.read_text())


def test_deepspeed_agrees_on_every_spelling_of_every_zero_key(tiny, tmp_path):
    keys = table()["keys"]["zero_optimization"]["keys"]
    spellings = {each for name, key in keys.items() for each in (name, *key.get("also", ()), key.get("switch", name))}
    spellings -= {*UNCHECKED, "cpu_offload_use_pin_memory"}
    configs = [{"zero_optimization": {"stage": 3, name: value}} for name in sorted(spellings) for value in VALUES]
    configs += [{"zero_optimization": True, "allgather_size": 7}, {"bfloat16": {"enabled": True}}, {"amp": {}}]
    normalized = [reading.normalized(config) for config in configs]
    (tmp_path / "asked.json").write_text(json.dumps(configs + normalized))
    said = json.loads(tiny.run(SCRIPTS / "deepspeed_verdicts.py", tmp_path / "asked.json").stdout.splitlines()[-1])
    wrong = []
    for config, ours, before, after in zip(
        configs, normalized, said[: len(configs)], said[len(configs) :], strict=True
    ):
        has_stage = reading.value_at(ours, "zero_optimization.stage") in (None, 0, 1, 2, 3)
        is_refused = not has_stage or any(each.kind != "unused" for each in checking.findings(ours))
        wrong += [config] * (is_refused != (before is None) or before != after)
    assert not wrong


@pytest.mark.long
def test_a_file_with_older_spellings_and_fixed_numbers_trains_with_those_numbers(launch, recipe, tiny):
    zero = {"stage": 3, "gather_16bit_weights_on_model_save": True, "max_live_parameters": 0, "sub_group_size": 0}
    optimizer = {"type": "Adam", "params": {"lr": 3e-3, "betas": [0.8, 0.95], "torch_adam": True}}
    own = {"zero_optimization": zero, "train_batch_size": 12, "gradient_clipping": 0.5, "optimizer": optimizer}
    launch.write("zero.json", json.dumps(own | {"bfloat16": {"enabled": True}}))
    recipe("full", strategy={"deepspeed": "zero.json"}, max_steps=2)
    assert "global batch: 12" in launch("run").stdout
    assert weights(launch)
