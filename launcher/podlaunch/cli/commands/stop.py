import click

from podlaunch import api
from podlaunch.cli import options, output, watching


@click.command()
@options.run_name
@click.option("--force", is_flag=True, help="Do not wait for a last checkpoint, or for hosts that cannot be reached.")
@options.yes
@options.as_json
def command(name: str | None, force: bool, yes: bool, as_json: bool) -> int:
    """RUN defaults to the latest run. The job first saves a checkpoint, if it can. The command returns once no process
    of the run is left. `launch resume` continues the run.
    """
    events: list[api.Event] = []  # there are none unless the run was live
    with output.Reporter(as_json) as reporter:

        def report(event: api.Event) -> None:
            events.append(event)
            reporter(event)

        ended = api.stop(name, force=force, report=report)
        for warning in ended.warnings if events else ():
            reporter(api.Event("warning", warning))
    is_unconfirmed = "unreachable" in ended.hosts and not ended.taken_over_by
    if as_json:
        output.as_json(ended)
    elif ended.state == "stopped":
        # Naming the step to resume from reads the store, and a bucket that is down would hold that up for minutes.
        output.line(watching.closing_text(ended, reads_store=not force))
    else:
        output.line(f"Run {ended.name} had already {ended.state}.")
    if events and is_unconfirmed:
        output.error(f"not every host confirmed the stop.\n{ended.message}")
        return 3
    if ended.message and not as_json and (events or is_unconfirmed or ended.taken_over_by):
        output.note(ended.message)
    return 0
