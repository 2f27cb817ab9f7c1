"""A mixture on real torch_xla."""

import pytest

from support.training import losses

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(1200)]


def test_a_packed_mixture_trains_over_spmd(launch, recipe):
    recipe("xla-spmd", "gemma3", "lora", {"CPU_NUM_DEVICES": "2"}, packing=True, max_steps=3)
    launch("run", "--set", "train.data=[{path: 'data*.jsonl', weight: 1, eval: 4}, {path: held.jsonl, weight: 0.5}]")
    assert len(losses(launch)) == 3 and "eval_loss" in {key for record in launch.metrics() for key in record}
