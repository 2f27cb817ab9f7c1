"""The names under which frameworks' logs reach metrics.jsonl."""

import json

import pytest

from podlaunch_payload.train.frameworks import logs


@pytest.mark.parametrize(
    ("usual", "names"),
    [
        ("loss", "loss train_loss train/loss Loss/train training-loss train_loss_step"),
        ("eval_loss", "val_loss eval/loss validation_loss val_loss_epoch val_loss/dataloader_idx_0"),
        ("learning_rate", "lr train/lr learning_rate lr-AdamW lr-SGD/pg1"),
        (None, "train_loss_epoch val_loss_step test_loss kl_loss val_loss/dataloader_idx_1 lr-SGD-momentum"),
    ],
)
def test_usual_spellings_feed_the_live_view(usual, names):
    for name in names.split():
        assert logs.usual_names({name: 0.5}) == ({usual: 0.5} if usual else {}), name


def test_a_record_keeps_the_scripts_names_and_values_but_not_in_place_of_its_step(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_METRICS", str(path := tmp_path / "metrics.jsonl"))
    logs.record(3, {"train_loss": 2.0, "loss": 1.0, "step": 96, "time": 0.2}, max_steps=9)
    logs.record(4, {"val_loss": 3.0, "step": 4})
    first, second = map(json.loads, path.read_text().splitlines())
    assert first.pop("time") > 1 and second.pop("time") > 1
    assert first == {"step": 3, "train_loss": 2.0, "loss": 1.0, "logged_step": 96, "logged_time": 0.2, "max_steps": 9}
    assert second == {"step": 4, "val_loss": 3.0, "eval_loss": 3.0}
