"""Works out which stage of the job a call of `Trainer.train()` is, and which checkpoint is its own."""

import dataclasses
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.layout import DONE, AttemptFolder, checkpoints_in
from podlaunch_payload.store import stages
from podlaunch_payload.store.stages import Finished, Origin, Restored, Resume, Stage

_STATE_FILE = "trainer_state.json"


@dataclass(frozen=True)
class Place:
    """Where a call of `train()` stands in the run. Steps are the run's."""

    stages: list[Stage]  # the last is this call's
    restored: Restored | None = None
    end: int | None = None  # where the stage ended in an earlier attempt, if it did

    @property
    def number(self) -> int:
        return len(self.stages)

    @property
    def start(self) -> int:
        return self.stages[-1].start


def identify(trainer: Any, folder: AttemptFolder) -> Stage:
    """Describe the call with values that are the same on every host and in every attempt."""
    output_dir = absolute(trainer.args.output_dir, folder)
    bases = (folder.root, Path(os.environ.get("LAUNCH_SCRATCH", "/")), Path("/"))
    return Stage(
        program=Path(sys.argv[0]).name,
        trainer=type(trainer).__name__,
        output_dir=str(next(output_dir.relative_to(base) for base in bases if output_dir.is_relative_to(base))),
        model=Path(str(getattr(trainer.model, "name_or_path", ""))).name,
    )


def absolute(path: str, folder: AttemptFolder) -> Path:
    """Return the path as the agent writes it. `abspath` alone would give the working folder with its links resolved."""
    full, root = Path(os.path.abspath(path)), folder.root.resolve()
    return folder.root / full.relative_to(root) if full.is_relative_to(root) else full


def locate(stage: Stage, folder: AttemptFolder) -> Place:
    """Return the call's place in the run: as a stage that an earlier attempt began, or else as a new stage."""
    finished, resume = hardlinks.finished_stages(folder), hardlinks.resume_of(folder)
    unfinished = _saved_since(finished, folder)
    if unfinished is not None:
        if stage.differences(unfinished.stages[-1]) == 0:  # the script caught an error, and tries again
            return Place(unfinished.stages)
        finished = unfinished
    earlier = resume.checkpoints[-1].origin.stages if resume.checkpoints else []
    finished_count = len(finished.stages)
    number = _match_imported_checkpoint(resume, finished_count + 1, folder)
    if not number:
        number = stages.recognise(stage, earlier, finished_count)
    if number:
        restored = resume.last_of(number)
        end = earlier[number].start if number < len(earlier) else None
        if end is None and restored and restored.origin.stops_early:
            end = restored.step
        this_stage = dataclasses.replace(stage, start=earlier[number - 1].start)
        return Place([*earlier[: number - 1], this_stage], restored, end)
    if len(earlier) > finished_count:
        other = earlier[-1]
        if other.trainer:
            hardlinks.warn(
                folder,
                f"checkpoint {resume.checkpoints[-1].step} is from {_describe(other)}, so {_describe(stage)} starts "
                "as a new stage, without it. To resume from it, keep the script's Trainer and output_dir as they were.",
            )
        finished = Finished(earlier, max(finished.step, resume.checkpoints[-1].step))
    return Place([*finished.stages, dataclasses.replace(stage, start=finished.step)])


def _saved_since(finished: Finished, folder: AttemptFolder) -> Finished | None:
    """Return how far the job got after the finished stages: by a script's own saves, or a Trainer that raised."""
    # The agent may not have staged these yet, and every host must come to the same step.
    marked = [
        (step, hardlinks.script_origin(folder))
        for step, path in checkpoints_in(folder.output).items()
        if (path / DONE).exists() and not hardlinks.save_from(folder, path)
    ]
    saves = (hardlinks.save_of(folder, step) for step in hardlinks.saved_steps(folder)[-1:])
    candidates = [(save.step, save.origin) for save in saves if save] + marked
    step, origin = max(candidates, key=lambda save: save[0], default=(0, Origin([])))
    return Finished(origin.stages, max(step, finished.step)) if origin.stage > len(finished.stages) else None


def _match_imported_checkpoint(resume: Resume, number: int, folder: AttemptFolder) -> int | None:
    """Return `number` if that stage's checkpoint has a Trainer's state but no class name, as with `--resume-from`."""
    restored = resume.last_of(number)
    if not restored or restored.origin.stages[-1].trainer:
        return None
    return number if (folder.restored(restored.step) / _STATE_FILE).exists() else None


def _describe(stage: Stage) -> str:
    return f"{stage.program}'s {stage.trainer} with output_dir {stage.output_dir}"
