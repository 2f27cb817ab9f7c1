import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@options.stack
def command(stack: str) -> None:
    """Worker K gets the name STACK-K. Save the output in a file that ~/.ssh/config includes, and save it again whenever
    the hosts are recreated.
    """
    reporter = output.Reporter(stdout_is_taken=True)
    output.line(api.ssh_config(stack, report=reporter, ask_passphrase=options.ask_passphrase).rstrip())
