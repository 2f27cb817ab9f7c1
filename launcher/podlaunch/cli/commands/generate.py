from typing import Literal

import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@click.argument("words", metavar='[RUN] "QUESTION"', nargs=-1, required=True)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(min=1),
    default=128,
    show_default=True,
    help="The longest answer, in tokens.",
)
@click.option(
    "--on",
    type=click.Choice(["here", "stack"]),
    help="Where to load the model. The default is here, unless the model is too large.",
)
@options.as_json
def command(words: tuple[str, ...], max_new_tokens: int, on: Literal["here", "stack"] | None, as_json: bool) -> None:
    """RUN defaults to the latest run. The model is loaded in a new process, on this machine's CPU or on the run's
    stack, and decodes greedily.
    """
    if len(words) > 2:
        raise click.UsageError("put the question in quotes.")
    name, question = words if len(words) == 2 else (None, words[0])
    if name is None and question in (run.name for run in api.list_runs()):
        raise click.UsageError(f'add a question, as in: launch generate {question} "Why is the sky blue?"')
    with output.Reporter(stdout_is_taken=True) as reporter:
        (answer,) = api.generate(
            name, question, max_new_tokens=max_new_tokens, on=on, report=reporter, ask_passphrase=options.ask_passphrase
        )
    output.result({"question": question, "answer": answer}, answer, as_json)
