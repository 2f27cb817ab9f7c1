"""`launch`: imports a command's module when it is called, and turns errors into messages and exit codes."""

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
    "init": "Create a project with a sample job, sample data and stacks.",
    "data": "Show a job's rows as the model will see them.",
    "plan": "Estimate whether a job fits a stack, and its time and cost.",
    "rehearse": "Test a job with a tiny model: train, save, kill, resume and export.",
    "doctor": "Check this machine, and a stack's hosts.",
    "run": "Run a job on a stack, and collect its results.",
    "status": "Show a run's state and step.",
    "logs": "Print a run's full output.",
    "attach": "Watch a run until it ends.",
    "stop": "Stop a run, and collect its checkpoints and results.",
    "resume": "Continue a run from a committed checkpoint.",
    "checkpoints": "List a run's committed checkpoints.",
    "collect": "Download a run's results from its hosts or its bucket.",
    "rm": "Delete a run: its checkpoints, its results and its record.",
    "generate": "Ask a run's model a question.",
    "export": "Copy a run's model to a folder, a bucket or the Hub.",
    "report": "Write an HTML page with a run's curves, failures, cost and answers.",
    "stacks": "List the stacks, with their state, price and cost so far.",
    "adopt": "Use SSH hosts or a TPU that you already have as a stack.",
    "up": "Bring a stack up, and wait until its hosts are ready.",
    "down": "Take a stack down, or forget an adopted one.",
    "ssh-all": "Run a command on every host.",
    "ssh": "Open a shell, or run a command, on one host.",
    "push": "Copy a file or folder to the hosts.",
    "pull": "Copy a file or folder from the hosts.",
    "forward": "Forward a host's port to this machine, for TensorBoard or Jupyter.",
    "ssh-config": "Print an ssh_config that lets ssh, rsync and VS Code reach the hosts.",
    "schema": "Print the JSON Schema of job files.",
    "completion": "Print a shell's tab-completion script.",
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
        help="Show the traceback of an error.",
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

        commands = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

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
    """Call `work`, print any error, and end the process with the exit code."""
    try:
        output.prepare_streams()  # it flushes, and the fast `ssh-all` may have left bytes for a closed pipe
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
        from podlaunch.cli.cloud_prompts import diagnose_unreachable

        try:
            diagnose_unreachable(output.settings.stack)
        except (KeyboardInterrupt, click.Abort):
            pass
        except Exception as error:
            output.error(_describe(error))
    output.finish()
    os._exit(code)  # threads may be blocked on input or on a host, and have nothing to save


def _describe(error: Exception) -> str:
    """Return the message to print for an error."""
    from podlaunch_payload.helper.files import MismatchError

    if isinstance(error, InputError | LaunchError | MismatchError):
        return str(error)
    if isinstance(error, StoreError):
        return f"{error}. Check your connection, the bucket's name and your permission to use it."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Fix that, and run the command again."
    return f"unexpected {type(error).__name__}: {error}. Run it again with --debug to see where."
