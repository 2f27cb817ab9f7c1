from typing import Any

import click

from podlaunch import api
from podlaunch.cli import options, output, stack_summary


@click.command()
@click.argument("stack")
@click.option("--hostfile", metavar="FILE", help="A file with one host on each line: [user@]host[:port] [slots=N].")
@click.option("--tpu", metavar="NODE", help="Adopt this TPU VM or pod, and add this machine's SSH key to it.")
@click.option("--zone", help="The TPU's zone.")
@click.option("--project", help="The TPU's project. The default is GOOGLE_PROJECT, or else your credentials' project.")
@click.option("--ssh-config", metavar="FILE", help="Read this file instead of ~/.ssh/config.")
@click.option(
    "--scratch",
    metavar="FOLDER",
    help="The folder for runs on each host. The default is on the disk with the most free space.",
)
@click.option(
    "--accept-new-keys",
    is_flag=True,
    help="Trust the hosts' current SSH keys, for example after you rebuilt the hosts.",
)
@options.yes
@options.as_json
def command(yes: bool, as_json: bool, **arguments: Any) -> None:
    """STACK is the name that you give the new stack. podlaunch never destroys adopted hosts. Run this command again
    after you change the hostfile or your ssh_config.
    """
    reporter = output.Reporter(stdout_is_taken=True)
    adopted = api.adopt(**arguments, report=reporter, ask_passphrase=options.ask_passphrase)
    stack_summary.show(adopted, as_json)
