"""The stages of a job, and which checkpoints they need kept.

A stage is one call of `Trainer.train()`. Each counts its own steps from 0, so the run counts on through them: a
stage's step N is the run's step `start + N`. Hosts, the store and the commands all know a checkpoint by the run's step.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stage:
    """One stage. Its texts identify a Trainer's stage after a restart, and are empty if a script saves by itself."""

    start: int = 0
    program: str = ""
    trainer: str = ""
    output_dir: str = ""
    model: str = ""

    def differences(self, other: "Stage") -> int | None:
        """Count the texts that differ. Return None if they differ too much for the two to be one stage.

        Some differences are usual, such as a time in `output_dir`, or a model whose path depends on the stack.
        """
        differing = {name for name in _IDENTIFYING if getattr(self, name) != getattr(other, name)}
        is_another = len(differing) > 1 if "output_dir" in differing else {"program", "trainer"} <= differing
        return None if is_another else len(differing)


_IDENTIFYING = ("program", "trainer", "output_dir", "model")


# Names with a random part make a new series at every save, so only the newest few series can be kept.
_MAX_SERIES = 3


@dataclass(frozen=True)
class Named:
    """Where a script put a save that keeps its own name. Paths are stored paths, as in `agent/save_paths.py`."""

    framework: str
    paths: list[str]  # its files and folders, in the order in which they were saved
    links: dict[str, str] = field(default_factory=dict)  # symbolic links to those, such as `latest`

    @property
    def series(self) -> set[str]:
        """Its paths without their numbers. A script's `step_20` replaces its `step_10`, but not its `best`."""
        return set(map(without_numbers, self.paths))


def without_numbers(path: str) -> str:
    return re.sub(r"\d+(\.\d+)?", "#", path)


@dataclass(frozen=True)
class Origin:
    """Where in the job a checkpoint was written. The default stands for a job of one stage."""

    stages: list[Stage] = field(default_factory=lambda: [Stage()])  # the last is the one that wrote it
    best: int | None = None  # the step of that stage's best checkpoint so far
    # True if the stage ends by loading its best checkpoint. It is a script's `load_best_model_at_end`, which Trainer
    # does not validate, so stored records may also hold None or a number.
    loads_best: object = False
    stops_early: bool = False  # a callback ended the stage at this step
    named: Named | None = None

    @property
    def stage(self) -> int:
        """The stage's number, from 1."""
        return len(self.stages)

    @property
    def start(self) -> int:
        return self.stages[-1].start

    @property
    def is_marked(self) -> bool:
        """Whether a script had the checkpoint committed by itself, as with a `.done` file."""
        return not self.named and not self.stages[-1].trainer


@dataclass(frozen=True)
class Restored:
    step: int
    origin: Origin
    of_other_hosts: list[str] = field(default_factory=list)  # in a named save, the files that this host did not write


@dataclass(frozen=True)
class Resume:
    """The checkpoints that were put on a host for an attempt, oldest first."""

    checkpoints: list[Restored] = field(default_factory=list)

    @property
    def step(self) -> int | None:
        """The step that the run goes on from."""
        return self.checkpoints[-1].step if self.checkpoints else None

    @property
    def step_for_script(self) -> int | None:
        """The step of $LAUNCH_RESUME_FROM: the newest that a script saved by itself, or else the first stage's.

        The hook finds a Trainer's checkpoint without the variable.
        """
        saved_by_script = [checkpoint for checkpoint in self.checkpoints if not checkpoint.origin.stages[-1].trainer]
        checkpoint = saved_by_script[-1] if saved_by_script else self.last_of(1)
        return checkpoint.step if checkpoint else None

    def last_of(self, stage: int) -> Restored | None:
        """Return the newest checkpoint of a stage."""
        return next((checkpoint for checkpoint in reversed(self.checkpoints) if checkpoint.origin.stage == stage), None)


@dataclass(frozen=True)
class Finished:
    """The stages that have ended on a host in this attempt, and the step at which the last of them did."""

    stages: list[Stage] = field(default_factory=list)
    step: int = 0


def lasting_steps(origins: Mapping[int, Origin]) -> set[int]:
    """Return the steps that outlast `keep`: each stage's last and best, and the newest of each series.

    `origins` is by step, oldest first.
    """
    last = {origin.stage: step for step, origin in origins.items()}
    best = {origins[step].best for step in last.values()}
    return {*last.values(), *(step for step in origins if step in best), *newest_of_each_series(origins)}


def newest_of_each_series(origins: Mapping[int, Origin]) -> list[int]:
    """Return the steps of the named saves that no later one replaces, newest first. `origins` is oldest first."""
    steps: list[int] = []
    replaced: set[str] = set()
    for step, origin in reversed(list(origins.items())):
        if origin.named and not origin.named.series <= replaced:
            steps.append(step)
            replaced |= origin.named.series
    return steps[:_MAX_SERIES]


def recognise(stage: Stage, stages: Sequence[Stage], passed: int) -> int | None:
    """Return the number of the stage among `stages` that `stage` repeats, or None if it is a new one.

    The first `passed` are over. It is usually the next, but a script may skip a stage whose result it finds.
    """
    candidates = [
        (differences, number)
        for number, earlier in enumerate(stages, 1)
        if number > passed and earlier.trainer and (differences := stage.differences(earlier)) is not None
    ]
    return min(candidates)[1] if candidates else None
