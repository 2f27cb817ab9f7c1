"""Tells the user, before a run, how a script's arguments and saves will be treated."""

import shlex

from podlaunch.progress import Event, Report
from podlaunch.runs.submit.trainer_configs import TRAINERS
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import CHECKPOINT, PLACEHOLDER


def report_doubts(job: Job, report: Report) -> None:
    """Report what podlaunch passes on without filling it in or checking it."""
    if CHECKPOINT not in job.inputs and any(CHECKPOINT in PLACEHOLDER.findall(argument) for argument in job.args):
        problem = f"args: {{{CHECKPOINT}}} reaches the script as typed"
        report(Event("warning", f"{problem}. It is filled in only under `checkpoints.resume_args`"))
    if job.module in TRAINERS:
        report(Event("detail", "The trainer checks its config's settings when it starts; `launch rehearse` tries that"))


def report_recovery(job: Job, report: Report) -> None:
    """Report the settings that take effect only at a save or a resume, which a dry run's commands do not show."""
    checkpoints = job.checkpoints
    if checkpoints.pattern:
        saves, done = shlex.join(checkpoints.pattern), shlex.quote(checkpoints.done or "")
        report(Event("detail", f"A save is {saves}, and is whole once {done} is written"))
    if checkpoints.resume_args:
        report(Event("detail", f"A resume adds the arguments {shlex.join(checkpoints.resume_args)}"))
