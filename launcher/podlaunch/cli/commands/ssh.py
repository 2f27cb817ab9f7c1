import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command(context_settings={"allow_interspersed_args": False})
@options.stack
@click.option("--worker", "-w", type=click.IntRange(min=0), default=0, show_default=True, help="The host's number.")
@click.argument("words", metavar="[-- COMMAND]", nargs=-1)
def command(stack: str, worker: int, words: tuple[str, ...]) -> int:
    """The exit code is that of the command on the host, as with ssh."""
    remote_command = options.command_of(words) if words else None
    reporter = output.Reporter(stdout_is_taken=True)
    code = api.ssh(remote_command, stack, worker=worker, report=reporter, ask_passphrase=options.ask_passphrase)
    output.settings.stack = None  # the host answered, whatever the command's code
    return code
