"""DPO and KTO on trl's real trainers, with a tiny model."""

import math

import pytest

from support.preferences import figures, recipe_for, train_cases

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]


def test_every_figure_equals_that_of_a_bare_trl_script(tiny, tmp_path):
    def case(shape, method, **args):
        return recipe_for(tmp_path, tiny.model, shape, method, **args)

    cases = {
        "dpo": case("turns", "full"),
        "dpo-implicit": case("implicit-turns", "lora", gradient_accumulation_steps=2, max_length=42),
        "dpo-text": case(
            "text", "lora", loss_type=["ipo", "sft"], loss_weights=[0.1, 1], precompute_ref_log_probs=True
        ),
        "dpo-implicit-text": case("implicit-text", "full", sync_ref_model=True, ref_model_sync_steps=2),
        "kto": case("labelled-turns", "full", undesirable_weight=1.5, gradient_accumulation_steps=2),
        "kto-text": case("labelled-text", "lora", per_device_train_batch_size=3, precompute_ref_log_probs=True),
        "apo": case("labelled-turns", "lora", loss_type="apo_zero_unpaired", train_sampling_strategy="random"),
    }
    for name, logs in train_cases(tiny, tmp_path, cases, ["podlaunch", "trl"]).items():
        ours = figures(logs["podlaunch"])
        assert ours == figures(logs["trl"]), name
        assert len({ours[step, "loss"] for step in range(1, 5)}) == 4 and math.isfinite(ours[4, "eval_loss"]), name
