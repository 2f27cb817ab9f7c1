"""What a resumed run logs under XLA, when its checkpoint was saved between two logs."""

import pytest

from support.training import losses

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(1200)]


def test_the_first_log_after_a_resume_includes_the_steps_before_the_save(launch, recipe, pod):
    recipe("xla-spmd", "llama", "lora", pod(), max_steps=4, save_steps=3, logging_steps=4)
    launch("run")
    unbroken = losses(launch)
    launch("resume", "--step", "3", "-y")
    assert losses(launch) == unbroken and [step for step, _ in unbroken] == [4]
