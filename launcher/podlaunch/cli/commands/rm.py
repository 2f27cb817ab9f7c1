import click

from podlaunch import api
from podlaunch.cli import completing, options, output


@click.command()
@click.argument("name", metavar="RUN", shell_complete=completing.runs)
@click.option("--force", is_flag=True, help="Stop the run first, and skip whatever cannot be reached or read.")
@options.yes
@options.as_json
def command(name: str, force: bool, yes: bool, as_json: bool) -> None:
    """RUN is a run's name, or the URL of its store in a bucket. The run's model is deleted too, so export it first if
    you need it.
    """

    def ask(removal: api.Removal) -> None:
        for warning in removal.warnings:
            output.note(f"warning: {warning}")
        options.confirm(
            f"Delete run {removal.name}, with its model and checkpoints, from {' and '.join(removal.places)}?", yes
        )

    removed = api.remove(name, force=force, confirm=ask, ask_passphrase=options.ask_passphrase)
    outcome = "forgotten, but some of it may be left:" if removed.left else "deleted."
    output.result(removed, "\n".join([f"Run {removed.name} is {outcome}", *removed.left]), as_json)
