import click

from podlaunch import api
from podlaunch.cli import checklists, completing, options, output


@click.command()
@click.option(
    "--stack", "-s", envvar="LAUNCH_STACK", shell_complete=completing.stacks, help="Also check this stack's hosts."
)
@options.as_json
def command(stack: str | None, as_json: bool) -> int:
    """This command creates no cloud host and installs nothing. It exits with 1 if a check fails, and with 3 if no host
    answers.
    """
    with output.Reporter(stdout_is_taken=True) as report:
        checklist = api.doctor(stack, report=report, ask_passphrase=options.ask_passphrase)
    code = checklists.show(checklist, as_json, "Nothing has failed.")
    logins = {check.status for check in checklist.checks if check.name == "SSH"}
    return 3 if logins == {"failed"} else code
