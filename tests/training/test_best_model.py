"""A script's load_best_model_at_end in the pinned environment, on ranks that share no disk."""

import pytest

from support.ranks import serving, trainer_on

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy, pytest.mark.long]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.python, "older_cases", DS_ACCELERATOR="cpu") as process:
        yield process


@pytest.mark.parametrize("zero", [None, 2, 3])
def test_the_best_checkpoint_is_loaded_and_no_copied_file_is_left(server, tmp_path, zero):
    settings = {"load_best_model_at_end": True, "max_steps": 3, "scores": [0, 1, 0]}
    if zero:
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        stage = {"stage": zero, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        stage["stage3_gather_16bit_weights_on_model_save"] = True
        settings["deepspeed"] = sizes | {"zero_optimization": stage}
    attempt = trainer_on(server, tmp_path, in_attempt=True)(settings)
    first, second = (host / "out/checkpoint-2" for host in attempt.hosts)
    assert attempt.weights == (first / "model.safetensors").read_bytes()
    assert zero == 3 or len(set(attempt.sums)) == 1  # under ZeRO-3, a rank holds only its shards
    assert not (second / "latest").exists() and not list(second.glob("*/*pp_rank_0*"))
    assert not list(second.glob("*/mp_rank_*")) and not list(first.glob("*/*pp_rank_1*"))
