"""The sample completions of a GRPO run, which are under `samples` in some records of its metrics."""

from dataclasses import dataclass
from typing import Any

import pydantic

_MAX_STEPS_SHOWN = 8


@dataclass(frozen=True)
class Sample:
    prompt: str
    completion: str
    rewards: dict[str, float | None]  # by the name of the reward function
    reward: float | None  # their weighted sum
    advantage: float | None


_SAMPLES = pydantic.TypeAdapter(list[Sample])


class Samples:
    """Collects the samples of each step."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[Sample]] = {}

    def add(self, step: int, record: dict[str, Any]) -> None:
        try:
            if samples := _SAMPLES.validate_python(record.get("samples", [])):
                self._by_step[step] = samples
        except pydantic.ValidationError:
            pass  # a script's own value under that key

    def shown(self) -> dict[int, list[Sample]]:
        """Return the samples of a few evenly spaced steps, the first and the last among them."""
        steps = sorted(self._by_step)
        if len(steps) > _MAX_STEPS_SHOWN:
            steps = [steps[index * (len(steps) - 1) // (_MAX_STEPS_SHOWN - 1)] for index in range(_MAX_STEPS_SHOWN)]
        return {step: self._by_step[step] for step in steps}
