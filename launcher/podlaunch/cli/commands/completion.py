import click
from click.shell_completion import get_completion_class

from podlaunch.cli import output


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """For bash, put `eval "$(launch completion bash)"` in ~/.bashrc, and likewise for zsh. For fish, use `launch
    completion fish | source`.
    """
    completion = get_completion_class(shell)
    assert completion
    output.line(completion(context.find_root().command, {}, "launch", "_LAUNCH_COMPLETE").source())
