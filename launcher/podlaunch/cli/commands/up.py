import click

from podlaunch import api
from podlaunch.cli import cloud_prompts, options, output, stack_summary


@click.command()
@options.stack
@options.retry_until_up
@click.option("--firewall-only", is_flag=True, help="Admit your present address, and change nothing else.")
@click.option("--replace", is_flag=True, help="Allow changes that replace live hosts, and so wipe their disks.")
@click.option("--force", is_flag=True, help="With --replace: also stop live runs, and give up uncollected results.")
@click.option("--keep-on-failure", is_flag=True, help="Leave hosts that fail to get ready up, and billing, to look at.")
@options.unlock
@options.yes
@options.as_json
def command(stack: str, yes: bool, as_json: bool, **choices: bool) -> None:
    """For a cloud stack it shows the price and asks first. Without capacity it moves on to the next zone.

    A local stack also comes up by itself whenever it is needed.
    """
    with output.Reporter(stdout_is_taken=True) as reporter:
        confirm = cloud_prompts.asker(reporter, yes)
        found = cloud_prompts.with_pulumi(
            lambda: api.up(stack, confirm=confirm, report=reporter, ask_passphrase=options.ask_passphrase, **choices),
            yes,
        )
    if choices["firewall_only"] and not as_json:
        output.line(f"The firewall of stack {stack} is up to date.")
    else:
        stack_summary.show(found, as_json)
