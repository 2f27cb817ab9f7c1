import click

from podlaunch import api
from podlaunch.cli import completing, options, output


@click.command()
@click.argument("name", metavar="RUN", shell_complete=completing.runs)
@click.option("--force", is_flag=True, help="Stop it first, and go on whatever cannot be reached or read.")
@options.yes
@options.as_json
def command(name: str, force: bool, yes: bool, as_json: bool) -> None:
    """RUN is a name, or the URL of its store. Its model goes too, so export that first."""

    def ask(doomed: api.Removal) -> None:
        options.confirm(
            f"Delete run {doomed.name}, with its model and checkpoints, from {' and '.join(doomed.places)}?", yes
        )

    removed = api.remove(name, force=force, confirm=ask, ask_passphrase=options.ask_passphrase)
    if as_json:
        output.as_json(removed)
    elif removed.left:
        output.line("\n".join([f"Run {removed.name} is forgotten, but some of it may be left:", *removed.left]))
    else:
        output.line(f"Run {removed.name} is deleted.")
