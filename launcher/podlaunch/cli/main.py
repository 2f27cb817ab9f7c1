"""`launch`: finds a command's module when it is called, and turns errors into messages and exit codes."""

import importlib
import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from podlaunch.cli import output
from podlaunch.errors import InputError, LaunchError, StoreError, exit_code_of, nearest

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

UNREACHABLE = 3
INTERRUPTED = 130
BROKEN_PIPE = 141

# The summaries live here so that --help imports no command.
COMMANDS = {
    "init": "Write a project: a job, sample data and stacks.",
    "data": "Show a job's rows as the model will see them.",
    "plan": "Say whether a job fits a stack, how it would run, and what it would cost.",
    "rehearse": "Try a job in miniature, here or on its hosts: train, save, kill, resume and export.",
    "doctor": "Check this machine, and a stack's hosts.",
    "run": "Run a job on a stack, and collect its results.",
    "status": "Show how a run is doing.",
    "logs": "Print a run's output.",
    "attach": "Watch a run until it ends.",
    "stop": "End a run's processes, and collect what it finished.",
    "resume": "Continue a run from a committed checkpoint.",
    "checkpoints": "List a run's committed checkpoints.",
    "collect": "Fetch what a run left on its hosts or in its bucket.",
    "rm": "Delete a run: its checkpoints, its results and its record.",
    "generate": "Ask a run's model a question.",
    "export": "Copy a run's model to a folder, a bucket or the Hub.",
    "report": "Write a page of a run's curves, faults, cost and answers.",
    "stacks": "List the stacks, with their prices and what those that are up have cost.",
    "adopt": "Make a stack of SSH hosts, or of a TPU, that you already have.",
    "up": "Bring a stack up, and wait until its hosts are ready.",
    "down": "Take a stack down, or forget an adopted one.",
    "ssh-all": "Run a command on every host.",
    "ssh": "Open a shell, or run a command, on one host.",
    "push": "Copy a file or folder to the hosts.",
    "pull": "Copy a file or folder from the hosts.",
    "forward": "Reach a host's port from this machine, as for TensorBoard or Jupyter.",
    "ssh-config": "Print an ssh_config with which ssh, rsync and VS Code reach every host.",
    "schema": "Print the JSON Schema of job files.",
    "completion": "Print the script that completes commands in a shell.",
}


def _debug_option() -> click.Option:
    def remember(_context: click.Context, _parameter: click.Parameter, value: bool) -> None:
        output.settings.debug |= value

    return click.Option(
        ["--debug"],
        is_flag=True,
        expose_value=False,
        is_eager=True,
        callback=remember,
        help="Show tracebacks.",
    )


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS and ctx.resilient_parsing:
            return None
        if cmd_name not in COMMANDS:
            raise click.UsageError(f"there is no command '{cmd_name}'. {nearest(cmd_name, COMMANDS)}", ctx)
        command: click.Command = importlib.import_module(f"podlaunch.cli.commands.{cmd_name.replace('-', '_')}").command
        if not any(parameter.name == "debug" for parameter in command.params):
            command.params.append(_debug_option())
            command.help = f"{COMMANDS[cmd_name]}\n\n{inspect.cleandoc(command.help or '')}"
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        found = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return found + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            return INTERRUPTED
        except BrokenPipeError:
            return BROKEN_PIPE


@click.group(cls=_Commands, params=[_debug_option()], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="podlaunch", message="podlaunch %(version)s")
def launch() -> None:
    """Fine-tune language models across SSH hosts. Start with `launch init`, then `launch run`."""


def main() -> None:
    exit_after(lambda: launch.main(prog_name="launch", standalone_mode=False) or 0)


def exit_after(work: Callable[[], int]) -> None:
    try:
        output.prepare_streams()  # it flushes, and the quick `ssh-all` may have left bytes for a closed pipe
        code = work()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        code = INTERRUPTED
    except BrokenPipeError:
        code = BROKEN_PIPE
    except Exception as error:
        if output.settings.debug:
            import traceback

            traceback.print_exc()
        output.error(_describe(error))
        code = exit_code_of(error)
    if code == UNREACHABLE and output.settings.stack:
        from podlaunch.cli.cloud_prompts import explain_silence

        try:
            explain_silence(output.settings.stack)
        except (KeyboardInterrupt, click.Abort):
            pass
        except Exception as error:
            output.error(_describe(error))
    output.finish()
    os._exit(code)  # threads may be blocked on input or on a host, and have nothing to save


def _describe(error: Exception) -> str:
    from podlaunch_payload.helper.files import MismatchError

    if isinstance(error, InputError | LaunchError | MismatchError):
        return str(error)
    if isinstance(error, StoreError):
        return f"{error}. Check your connection, the bucket's name and your right to use it."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Mend that, and run this again."
    return f"unexpected {type(error).__name__}: {error}. Run it again with --debug to see where."
