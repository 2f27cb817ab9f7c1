import click

from podlaunch import api
from podlaunch.cli import options, output, stack_summary


@click.command()
@click.argument("stack")
@click.option("--hostfile", metavar="FILE", help="A host a line: [user@]host[:port] [slots=N].")
@click.option(
    "--tpu", metavar="NODE", help="In place of a hostfile: a TPU VM or pod. This machine's key is added to it."
)
@click.option("--zone", help="The TPU's zone.")
@click.option("--project", help="The TPU's project. By default GOOGLE_PROJECT, else that of your credentials.")
@click.option("--ssh-config", metavar="FILE", help="In place of ~/.ssh/config.")
@click.option("--scratch", metavar="FOLDER", help="Where runs live on each host. By default its roomiest disk.")
@click.option("--accept-new-keys", is_flag=True, help="Pin the keys that the hosts show now, after you rebuilt them.")
@options.yes
@options.as_json
def command(
    stack: str,
    hostfile: str | None,
    tpu: str | None,
    zone: str | None,
    project: str | None,
    ssh_config: str | None,
    scratch: str | None,
    accept_new_keys: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """The hosts are never destroyed. Run this again after changing the hostfile or your ssh_config."""
    adopted = api.adopt(
        stack,
        hostfile,
        tpu=tpu,
        zone=zone,
        project=project,
        ssh_config=ssh_config,
        scratch=scratch,
        accept_new_keys=accept_new_keys,
        report=output.Reporter(stdout_is_taken=True),
        ask_passphrase=options.ask_passphrase,
    )
    stack_summary.show(adopted, as_json)
