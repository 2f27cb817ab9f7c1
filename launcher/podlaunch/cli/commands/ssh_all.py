import contextlib
import os
import sys

import click

from podlaunch import api
from podlaunch.cli import fast_ssh_all, options, output
from podlaunch.cli.host_output import LiveLines
from podlaunch.ssh import fanout


@click.command(context_settings={"allow_interspersed_args": False})
@options.stack
@options.workers
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e8, min_open=True),
    metavar="SECONDS",
    help="End the command after this long.",
)
@click.option("--fold", is_flag=True, help="Wait for all hosts, then print identical results only once.")
@click.option("--no-stdin", "-n", is_flag=True, help="Do not read standard input.")
@options.as_json
@click.argument("words", metavar="-- COMMAND", nargs=-1, required=True)
def command(
    stack: str,
    workers: str | None,
    timeout: float | None,
    fold: bool,
    no_stdin: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """A COMMAND of one word, such as a quoted string, is run by the shell. Several words are passed as exact arguments.

    Piped input goes to every host. Ctrl-C ends the command on all hosts.
    """
    live = None if fold or as_json else LiveLines()
    try:
        results = api.ssh_all(
            options.command_of(words),
            stack,
            workers=workers,
            timeout=timeout,
            stdin=None if no_stdin or sys.stdin is None or sys.stdin.isatty() else _read_input,
            on_output=live,
            report=output.Reporter(stdout_is_taken=True),
            ask_passphrase=options.ask_passphrase,
        )
    finally:
        if live:
            live.finish()
    if as_json:
        output.as_json([vars(result) | _decoded(result) for result in results])
    elif fold:
        _print_folded(results)
    return conclude(results, bool(live))


def conclude_fast(command: fast_ssh_all.Command, failure: BaseException | None) -> int:
    """Report a command that the fast path ran and that did not succeed, and return the exit code."""
    if failure:
        raise failure
    output.settings.stack = command.stack
    return conclude(fanout.results_of(command.cluster, command.workers, command.endings), is_live=True)


def conclude(results: list[api.HostResult], is_live: bool) -> int:
    """Print the hosts' failures, and return 3 if a host could not run the command, 1 if a command failed, or 0."""
    for result in results:
        if result.error:
            output.error(result.error)
        elif result.exit_code and is_live:
            output.note(output.prefix(result.worker) + _exit_text(result))
    if any(result.error for result in results):
        return 3
    return 1 if any(result.exit_code for result in results) else 0


def _read_input(size: int) -> bytes:
    with contextlib.suppress(OSError):
        return os.read(0, size)
    return b""


def _decoded(result: api.HostResult) -> dict[str, str]:
    return {"stdout": result.stdout.decode(errors="replace"), "stderr": result.stderr.decode(errors="replace")}


def _exit_text(result: api.HostResult) -> str:
    return "timed out" if result.timed_out else f"exit code {result.exit_code}"


def _print_folded(results: list[api.HostResult]) -> None:
    """Print each distinct result once, under the workers that gave it."""
    groups: dict[tuple[object, ...], list[api.HostResult]] = {}
    for result in results:
        if not result.error:
            groups.setdefault((result.exit_code, result.stdout, result.stderr), []).append(result)
    for group in groups.values():
        first = group[0]
        workers = f"[{output.ranges([result.worker for result in group])}]"
        output.line(f"{workers} {_exit_text(first)}" if first.exit_code else workers)
        for text in filter(None, _decoded(first).values()):
            output.line(text.removesuffix("\n"))
