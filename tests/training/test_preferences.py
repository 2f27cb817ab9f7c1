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


def assert_follow_their_first(logs):
    """Check each case against the first whose name starts with the same two words, which differs only in its engine."""
    first = {}
    for name, log in logs.items():
        found = figures(log["podlaunch"])
        curve = [*(found[step, "loss"] for step in range(1, 5)), found[4, "eval_loss"]]
        print(name, curve)
        # The model starts as its reference, so every reward is 0.
        assert curve[0] == pytest.approx(0.5 if name.startswith("kto") else math.log(2), abs=1e-5), name
        assert curve[-1] < curve[0] - 0.002, name
        assert curve == pytest.approx(first.setdefault(tuple(name.split("-")[:2]), curve), abs=1e-4), name


def engine_cases(tiny, folder, *names):
    """Return the cases with names such as `dpo-lora-3`: an objective, a method, a ZeRO stage or 0, and any options."""
    options = {"precomputed": {"precompute_ref_log_probs": True}, "recomputed": {"activation_checkpointing": True}}
    cases = {}
    for name in names:
        objective, method, stage, *more = name.split("-")
        args = {"per_device_train_batch_size": 2, "learning_rate": 2e-5 if method == "full" else 2e-4}
        args |= {key: value for option in more for key, value in options[option].items()}
        shape = {"dpo": "turns", "kto": "labelled-turns"}[objective]
        cases[name] = recipe_for(folder, tiny.wide, shape, method, int(stage), **args)
    return cases


def test_deepspeed_gives_the_losses_of_torchrun_on_two_ranks(tiny, tmp_path):
    cases = engine_cases(tiny, tmp_path, "dpo-full-0", "dpo-full-3", "kto-qlora-0", "kto-qlora-2-precomputed")
    assert_follow_their_first(train_cases(tiny, tmp_path, cases, ["podlaunch"], ranks=2))


@pytest.mark.long
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_every_method_under_every_engine(tiny, tmp_path, objective):
    stages = ("0", "1", "2-precomputed", "3-recomputed", "3-precomputed")
    names = [f"{objective}-{method}-{stage}" for method in ("full", "lora") for stage in stages]
    names += [f"{objective}-qlora-{stage}" for stage in stages[:3]]
    assert_follow_their_first(train_cases(tiny, tmp_path, engine_cases(tiny, tmp_path, *names), ["podlaunch"], ranks=2))
