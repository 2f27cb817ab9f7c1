"""Prompts for cloud stacks: before paying, before installing Pulumi, and when the hosts cannot be reached."""

from __future__ import annotations

import collections
import select
import sys
import termios
from collections.abc import Callable
from typing import Any, TypeVar

import click

from podlaunch import api
from podlaunch.cli import options, output

T = TypeVar("T")

_ANSWER_SECONDS = 300


def price_prompt(reporter: output.Reporter, yes: bool) -> Callable[[api.Proposal], None]:
    """Return a function that prints a proposal with its price, and raises unless the user or `yes` accepts it."""

    def ask(proposal: api.Proposal) -> None:
        from podlaunch.spec.offer import price_text  # slow to import

        zones = ", else ".join(proposal.zones)
        rows = [("Hosts", proposal.summary), ("Zone", zones), ("For", proposal.purpose)]
        rows += [("Changes", _summary(proposal.changes)), ("Destroys", ", ".join(proposal.destroys))]
        condition = ", once they have proved that they can" if proposal.idle_minutes else ""
        rows += [("Idle", output.idle_text(proposal.idle_minutes) + condition)]
        rows += [("Price", price_text(proposal.price_per_hour)), *(("", note) for note in proposal.price_notes)]
        reporter.pause()
        output.note("".join(f"\n  {label:<9}{text}" for label, text in rows if text) + "\n")
        verb = "Replace hosts of" if proposal.destroys else "Bring up"
        options.confirm(f"{verb} stack {proposal.stack}, at {price_text(proposal.price_per_hour)}?", yes)

    return ask


def _yes_no_prompt(reporter: output.Reporter, is_unattended: bool) -> Callable[[str], bool] | None:
    """Return a function that asks a yes-or-no question while hosts bill, or None if nobody is there to answer."""
    if is_unattended or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None

    def ask(question: str) -> bool:
        reporter.pause()
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # keys pressed before the prompt must not count as its answer
        click.echo(f"{output.plain(question)} [y/N]: ", nl=False, err=True)
        # The user may have left, and the question must not keep the hosts billing.
        if not select.select([sys.stdin], [], [], _ANSWER_SECONDS)[0]:
            output.note(f"no answer within {_ANSWER_SECONDS} s")
            return False
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return ask


def start_run(
    start: Callable[..., api.RunStatus], arguments: dict[str, Any], reporter: output.Reporter, yes: bool, detach: bool
) -> api.RunStatus:
    """Call `start`, which is `api.run` or `api.resume`, with `arguments` and every prompt that it may need."""
    prompts = {
        "confirm": price_prompt(reporter, yes),
        "ask": _yes_no_prompt(reporter, is_unattended=yes or detach),
        "ask_passphrase": options.ask_passphrase,
    }
    return with_pulumi(lambda: start(**arguments, **prompts, report=reporter), yes)


def offer_to_take_down(ended: api.RunStatus, reporter: output.Reporter, is_unattended: bool) -> None:
    """Ask whether to take down hosts that a failed run has left billing. The run's message gives their cost."""
    ask = _yes_no_prompt(reporter, is_unattended)
    if not (ended.left_billing and ask and ask(f"Take stack {ended.stack} down now?")):
        return
    try:
        output.note(api.down(ended.stack, report=reporter, ask_passphrase=options.ask_passphrase).message)
    except (api.LaunchError, api.InputError) as error:  # the command still exits with the run's own code
        output.error(f"stack {ended.stack} stays up: {error}")


def with_pulumi(work: Callable[[], T], yes: bool) -> T:
    """Return `work()`. If it needs the Pulumi CLI, offer to install that and call `work` again."""
    try:
        return work()
    except api.PulumiMissingError:
        options.confirm("Cloud stacks need the Pulumi CLI. Download it from pulumi.com into LAUNCH_HOME?", yes)
    output.note(f"Installed {api.install_pulumi()}")
    return work()


def diagnose_unreachable(stack: str) -> None:
    """Print why a stack's hosts do not answer. The firewall is updated only if the user agrees in a terminal."""
    diagnosis = api.diagnose(stack)
    for finding in diagnosis.findings:
        output.note(finding)
    if diagnosis.new_address and sys.stdin.isatty() and click.confirm("Update the firewall now?", err=True):
        with output.Reporter(stdout_is_taken=True) as reporter:
            api.up(stack, firewall_only=True, report=reporter)
        output.note(f"The firewall admits {diagnosis.new_address}. Run your command again.")


def _summary(changes: list[str]) -> str:
    """Summarize Pulumi's changes, as in "create Vpc, 2 x Instance; update SecurityGroup"."""
    kinds: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for operation, kind, *_ in map(str.split, changes):
        kinds[operation][kind] += 1
    return "; ".join(
        f"{operation} {', '.join(kind if count == 1 else f'{count} x {kind}' for kind, count in counts.items())}"
        for operation, counts in kinds.items()
    )
