"""Whether a job fits, how it would run and what it would cost. No host is touched, and no cloud account is needed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from podlaunch.provision import stacks
from podlaunch.runs.submit import fit
from podlaunch.sizing import ranking
from podlaunch.sizing.job_inputs import Subject
from podlaunch.sizing.needs import Need
from podlaunch.sizing.plan import SLOW_PROCESSORS, Plan
from podlaunch.sizing.suggestions import Change
from podlaunch.spec.jobfile import DEFAULT_RECIPE, JobFile, find_job, load_job
from podlaunch.spec.offer import price_text

__all__ = ["Change", "Need", "Plan", "compare", "plan"]


def plan(job: str | Path | None = None, stack: str = "local", *, overrides: Sequence[str] = ()) -> Plan:
    """Plans a job on a stack. If it does not fit, `changes` has the smallest change, then the cheapest other stacks."""
    job_file = load_job(find_job(job, stacks.own_recipe(stack) or DEFAULT_RECIPE), overrides, check_rows=False)
    subject = _subject(job_file, stacks.describe(stack, cached=True).profile)
    made = fit.on_stack(job_file, stack, subject)
    if made.fits is not False:
        return made
    others = [each for each in _on_every_stack(job_file, subject) if each.stack != stack]
    others = [each for each in others if SLOW_PROCESSORS not in each.caveats]
    as_written = min((each for each in others if each.fits), key=ranking.by_cost, default=None)
    moves = [_move_to(as_written)] if as_written else []
    if cheaper := _cheapest_with_a_change(job_file, subject, others, may_lose_quality=not moves and not made.changes):
        changed, change = cheaper
        if not as_written or ranking.by_cost(changed) < ranking.by_cost(as_written):
            moves.insert(0, _move_to(changed).then(change))
    return dataclasses.replace(made, changes=[*made.changes, *moves])


def _cheapest_with_a_change(
    job_file: JobFile, subject: Subject | None, plans: list[Plan], may_lose_quality: bool
) -> tuple[Plan, Change] | None:
    """Of the stacks that the job fits only after a change, returns the cheapest one's plan with that change."""
    found = []
    for each in (each for each in plans if each.fits is False):
        for change in (change for change in each.changes if may_lose_quality or not change.loses_quality):
            changed = load_job(job_file.document.path, [*job_file.overrides, *change.overrides], check_rows=False)
            found.append((fit.on_stack(changed, each.stack, subject, with_changes=False), change))
    found = [pair for pair in found if pair[0].fits]
    return min(found, key=lambda pair: (pair[1].loses_quality, ranking.by_cost(pair[0])), default=None)


def compare(job: str | Path | None = None, *, overrides: Sequence[str] = ()) -> list[Plan]:
    """A plan for every stack. Those that fit come first, in the order of their cost and time together."""
    job_file = load_job(find_job(job), overrides, check_rows=False)
    return _on_every_stack(job_file, _subject(job_file))


def _move_to(other: Plan) -> Change:
    return Change(f"run it on stack {other.stack}, at {price_text(other.price_per_hour)}", [], other.stack)


def _subject(job_file: JobFile, profile: str = "") -> Subject | None:
    return Subject(job_file.job.train, profile) if job_file.job.train else None


def _on_every_stack(job_file: JobFile, subject: Subject | None) -> list[Plan]:
    plans = [fit.on_stack(job_file, name, subject) for name in stacks.names()]
    return sorted(plans, key=ranking.by_cost_and_time)
