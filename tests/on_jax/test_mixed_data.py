"""A mixture with the Keras trainer."""

import json

import pytest

from support.training import QUICK, losses

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(1200)]


def test_an_epoch_has_the_rows_that_the_weights_draw(launch, stacks, reference):
    for name, count in (("a", 6), ("b", 3)):
        launch.write(f"{name}.jsonl", "".join(json.dumps({"text": f"{name} {each}"}) + "\n" for each in range(count)))
    data = [{"path": "a*.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 1, "eval": 1}]
    args = {"num_train_epochs": 1, "logging_steps": 1, "max_length": 16, "per_device_train_batch_size": 2}
    train = {"model": str(reference.models / "gemma3-wide"), "data": data, "method": "lora", "args": args}
    launch.write_job({"name": "r", "engine": "jax", "env": QUICK, "train": train})
    launch("run", "--stack", "one")
    assert len(losses(launch)) == 6 and "eval_loss" in {key for record in launch.metrics() for key in record}
