"""SSH hosts on this machine. They are the same servers that `launch` starts for the stack when it needs them."""

from typing import Any

import pulumi
from pulumi.dynamic import CreateResult, DiffResult, ReadResult, Resource, UpdateResult

from podlaunch import paths
from podlaunch.localhosts import cluster as local
from podlaunch.spec import outputs
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.stackconfig import LocalConfig
from podlaunch_stacks.dynamic import Props, Provider, changed


def _described(props: Props) -> Cluster:
    state_folder = paths.stack_state(props["project"], props["stack"])
    return local.describe(props["stack"], state_folder, int(props["hosts"]), int(props["slots"]))


def _started(props: Props) -> Props:
    """Start the servers, and return the properties with the `cluster` output added."""
    running = local.wake(_described(props))
    hosts = [
        outputs.HostOutput(
            instance_id=host.instance_id,
            address=host.route.address,
            private_address=host.private_address,
            port=host.route.port,
            user=host.route.user,
            slots=host.slots,
            host_key=host.host_key,
        )
        for host in running.hosts
    ]
    output = outputs.ClusterOutput(
        format=1, hosts=hosts, scratch=running.hosts[0].scratch, platform=running.platform, price_per_hour=0
    )
    return {**props, "cluster": output.model_dump(exclude_none=True)}


class ServersProvider(Provider):
    def create(self, props: Props) -> CreateResult:
        return CreateResult(props["stack"], _started(props))

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        return DiffResult(changes=bool(changed(olds, news, "hosts", "slots")))

    def update(self, _id: str, _olds: Props, news: Props) -> UpdateResult:
        return UpdateResult(_started(news))

    def read(self, id_: str, props: Props) -> ReadResult:
        """Start the servers again, since idle ones exit and come back on other ports."""
        return ReadResult(id_, _started(props))

    def delete(self, _id: str, props: Props) -> None:
        local.down(_described(props))


class _Servers(Resource, module="podlaunch", name="LocalServers"):
    cluster: pulumi.Output[dict[str, Any]]


class LocalHosts(pulumi.ComponentResource):
    """A cluster on this machine. Its `cluster` attribute is what a program exports for `launch`."""

    def __init__(self, name: str, config: LocalConfig, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("podlaunch:index:LocalHosts", name, None, opts)
        props = {"project": pulumi.get_project(), "stack": pulumi.get_stack(), "cluster": None}
        sizes = {"hosts": config.hosts, "slots": config.slots}
        self.cluster = _Servers(ServersProvider(), name, props | sizes, pulumi.ResourceOptions(parent=self)).cluster
        self.register_outputs({})
