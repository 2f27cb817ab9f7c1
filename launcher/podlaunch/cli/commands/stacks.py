import time

import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@options.as_json
def command(as_json: bool) -> None:
    """This project's, the bundled ones and the adopted ones. A stack whose hosts have ended is cleared up."""
    with output.Reporter(stdout_is_taken=True) as reporter:
        found = api.list_stacks(report=reporter)
    if as_json:
        output.as_json(found)
        return
    rows = [
        (
            each.name,
            each.kind,
            ("up, UNGUARDED" if each.guarded is False else "up") if each.up else "down",
            len(each.hosts),
            each.device or each.accelerator,
            f"{each.price_per_hour:,.2f}" if each.price_per_hour else "-",
            time.strftime("%b %d %H:%M", time.localtime(each.since)) if each.since else "",
            f"{each.cost:,.2f}" if each.cost else "",
        )
        for each in found
    ]
    output.table(("STACK", "KIND", "STATE", "HOSTS", "DEVICES", "$/HOUR", "SINCE", "$ SO FAR"), rows)
