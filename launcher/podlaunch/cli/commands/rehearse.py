import os
import signal
import sys
from typing import Any

import click

from podlaunch import api
from podlaunch.cli import checklists, cloud_prompts, completing, options, output


@click.command()
@options.job
@click.option(
    "--stack",
    "-s",
    default="local",
    envvar="LAUNCH_STACK",
    shell_complete=completing.stacks,
    help="The stack that the job is meant for.",
)
@options.overrides
@click.option("--on", metavar="STACK", help="Rehearse on this adopted stack instead of this machine.")
@click.option("--on-hosts", is_flag=True, help="Rehearse on the stack's own hosts. Asks before creating any.")
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), default=10, help="Stop an attempt after this many minutes."
)
@click.option("--down", is_flag=True, help="With --on-hosts: take the stack down afterwards, even if it was up before.")
@click.option("--keep-up", is_flag=True, help="With --on-hosts: leave the stack up, even if it was down before.")
@click.option(
    "--report",
    "report_file",
    metavar="FILE",
    help="With --on-hosts: the report's path. The default is runs/rehearsal-STACK.json.",
)
@options.retry_until_up
@options.yes
@options.as_json
def command(
    on: str | None,
    on_hosts: bool,
    down: bool,
    keep_up: bool,
    report_file: str | None,
    retry_until_up: bool,
    yes: bool,
    as_json: bool,
    **arguments: Any,
) -> int:
    """JOB is a job file or the name of a bundled recipe, and defaults to ./launch.yaml. The command trains a tiny model
    of the same architecture on this machine's CPU, with your data and the engine and strategy that the stack would use.
    It kills and resumes the job, compares the result with an uninterrupted run, and exports and reloads the model. The
    stack itself is not used.

    With --on-hosts, it does the same on the stack's own devices, checks the hosts, and writes a report without secrets
    that you can attach to a bug report.
    """
    if on and on_hosts:
        raise click.UsageError("--on and --on-hosts name different hosts to rehearse on. Give one of them.")
    if down and keep_up:
        raise click.UsageError("--down and --keep-up contradict each other. Give one of them.")
    for_hosts = {"--down": down, "--keep-up": keep_up, "--report": report_file, "--retry-until-up": retry_until_up}
    if not on_hosts and (given := [flag for flag, is_given in for_hosts.items() if is_given]):
        raise click.UsageError(f"{given[0]} applies only with --on-hosts. Add that, or leave it out.")
    _end_as_on_ctrl_c()
    with output.Reporter(stdout_is_taken=True) as report:
        arguments |= {"report": report, "ask_passphrase": options.ask_passphrase}
        checklist: api.Checklist
        if on_hosts:
            arguments |= {"report_file": report_file, "retry_until_up": retry_until_up}
            arguments |= {"down": down if down or keep_up else None, "confirm": cloud_prompts.price_prompt(report, yes)}
            checklist = cloud_prompts.with_pulumi(lambda: api.rehearse_on_hosts(**arguments), yes)
        else:
            checklist = api.rehearse(**arguments, on=on)
    return checklists.show(checklist, as_json, "The rehearsal passed.")


def _end_as_on_ctrl_c() -> None:
    """Make SIGTERM and a closed terminal act like Ctrl-C, so that the rehearsal takes down the hosts that it made."""
    signals = [name for name in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(name) is signal.SIG_DFL]

    def interrupt(number: int, _frame: object) -> None:
        for name in signals:  # a terminal and its shell both send HUP, and the second would interrupt the cleanup
            signal.signal(name, lambda *_: None)
        if number == signal.SIGHUP:  # writing to the closed terminal would fail
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise KeyboardInterrupt

    for name in signals:
        signal.signal(name, interrupt)
