"""What a report says of one run."""

from dataclasses import dataclass

from podlaunch.report.curves import Points


@dataclass(frozen=True)
class AttemptSummary:
    """An attempt. `began` is when its job started, or 0 if it never did."""

    number: int
    began: float
    seconds: float
    first_step: int
    last_step: int
    kept_step: int  # the steps after it were lost, or done again
    outcome: str
    message: str

    @property
    def useful_seconds(self) -> float:
        """Its time is shared evenly among its steps."""
        if (steps := self.last_step - self.first_step) <= 0:
            return self.seconds * (self.outcome in ("succeeded", "running", "collecting"))
        return self.seconds * min(1, max(0, self.kept_step - self.first_step) / steps)


@dataclass(frozen=True)
class Story:
    name: str
    state: str
    hardware: str
    step: int
    seconds: float
    cost: float
    loss: float | None
    stages: dict[int, dict[str, Points]]  # each stage's curves
    tries: list[AttemptSummary]
    checkpoints: list[tuple[int, float]]  # steps, and when each was committed
    answers: list[tuple[str, str]]
    provenance: dict[str, str]
    job: str

    @property
    def useful_seconds(self) -> float:
        return sum(each.useful_seconds for each in self.tries)
