import click

from podlaunch import api
from podlaunch.cli import cloud_prompts, options, output, stack_summary


@click.command()
@options.stack
@options.retry_until_up
@click.option("--firewall-only", is_flag=True, help="Only update the firewall to admit your current IP address.")
@click.option("--replace", is_flag=True, help="Allow changes that replace live hosts, and so wipe their disks.")
@click.option(
    "--force", is_flag=True, help="With --replace: also stop live runs, and lose results that are only on the hosts."
)
@click.option(
    "--keep-on-failure", is_flag=True, help="Keep hosts that fail to become ready, for debugging. They keep billing."
)
@options.unlock
@options.yes
@options.as_json
def command(stack: str, yes: bool, as_json: bool, **choices: bool) -> None:
    """For a cloud stack, the command shows the price and asks first. If a zone has no capacity, it tries the next zone.

    The local stack also comes up by itself whenever it is needed.
    """
    with output.Reporter(stdout_is_taken=True) as reporter:
        confirm = cloud_prompts.price_prompt(reporter, yes)
        status = cloud_prompts.with_pulumi(
            lambda: api.up(stack, confirm=confirm, report=reporter, ask_passphrase=options.ask_passphrase, **choices),
            yes,
        )
    if choices["firewall_only"] and not as_json:
        output.line(f"The firewall of stack {stack} is up to date.")
    else:
        stack_summary.show(status, as_json)
