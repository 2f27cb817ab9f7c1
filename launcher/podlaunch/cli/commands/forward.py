import click

from podlaunch import api
from podlaunch.cli import completing, host_output, options, output


@click.command()
@options.stack
@click.option("--worker", "-w", type=click.IntRange(min=0), help="The host's number. The default is the first host.")
@click.option(
    "--run", metavar="RUN", shell_complete=completing.runs, help="Use this run's host, environment and output folder."
)
@click.argument("ports")
@click.argument("words", metavar="[-- COMMAND]", nargs=-1)
def command(stack: str, worker: int | None, run: str | None, ports: str, words: tuple[str, ...]) -> int:
    """PORTS is a port (6006), a local port and a host's port (8080:6006), or a list of those (6006,8888). Forwarding
    lasts until Ctrl-C, or until COMMAND ends on the host.
    """

    def announce(opened: list[api.Forwarded]) -> None:
        for forward in opened:
            output.line(
                f"http://127.0.0.1:{forward.local_port} leads to port {forward.port} of worker {forward.worker}"
            )

    lines = host_output.LiveLines()
    code = api.forward(
        ports,
        stack,
        worker=worker,
        run=run,
        command=options.command_of(words) if words else None,
        on_ready=announce,
        on_output=lines,
        report=output.Reporter(stdout_is_taken=True),
        ask_passphrase=options.ask_passphrase,
    )
    lines.finish()
    output.settings.stack = None  # the host answered, whatever the command's code
    return code
