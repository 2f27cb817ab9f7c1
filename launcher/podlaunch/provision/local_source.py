"""Stacks of hosts on this machine, which are started whenever a command needs them."""

from podlaunch.localhosts import cluster as local
from podlaunch.progress import Report
from podlaunch.provision.source import StackSource
from podlaunch.provision.workspace import Workspace
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.stackconfig import LocalConfig


class LocalSource(StackSource):
    destroys_hosts = True
    uses_ssh_config = False

    def describe(self, workspace: Workspace, prefer_cache: bool) -> Cluster:
        config = workspace.config()
        assert isinstance(config, LocalConfig)
        return local.describe(workspace.stack, workspace.state_folder, config.hosts, config.slots)

    def is_up(self, cluster: Cluster) -> bool:
        return local.is_up(cluster)

    def wake(self, cluster: Cluster) -> Cluster:
        return local.wake(cluster)

    def down(self, cluster: Cluster, report: Report, unlock: bool) -> bool:
        local.down(cluster)
        return True

    def down_question(self, stack: str) -> str:
        return f"Take stack {stack} down, and delete its hosts' home and scratch folders?"
