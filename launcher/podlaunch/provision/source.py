"""The interface of a stack's source: where its hosts come from. The table of sources is in `stacks`."""

from abc import ABC, abstractmethod

from podlaunch.progress import Report
from podlaunch.provision.workspace import Workspace
from podlaunch.spec.cluster import Cluster
from podlaunch.ssh.session import Session


class StackSource(ABC):
    uses_pulumi = False  # Pulumi makes the hosts in a cloud, so the stack has a state, a price and a bucket
    destroys_hosts: bool  # `down` deletes the hosts' disks, and does not only forget the stack
    uses_ssh_config: bool  # logins use the user's own keys and ssh_config, and not a key that podlaunch made

    def describe(self, workspace: Workspace, prefer_cache: bool) -> Cluster:
        """Return the cluster of a stack file that names this source, without touching a host.

        With `prefer_cache`, nothing remote is asked about a stack that was last seen down.
        """
        raise NotImplementedError("no stack file can name this source")

    @abstractmethod
    def is_up(self, cluster: Cluster) -> bool:
        """Return whether any part of the stack exists."""

    @abstractmethod
    def wake(self, cluster: Cluster) -> Cluster:
        """Return the cluster as it can be reached now. This never starts anything that bills."""

    def connect(self, session: Session, cluster: Cluster, report: Report, for_a_run: bool) -> Cluster:
        """Like `wake`, but refuse a stack that is down, and wait for one that is starting."""
        return self.wake(cluster)

    def up(self, cluster: Cluster) -> Cluster:
        """Get the hosts for `launch up`. Pulumi's stacks go through `bringup`, which first shows their price."""
        return self.wake(cluster)

    @abstractmethod
    def down(self, cluster: Cluster, report: Report, unlock: bool) -> bool:
        """Take the stack down, and return whether its hosts are known to be gone."""

    @abstractmethod
    def down_question(self, stack: str) -> str:
        """Return the question that the user is asked before `down`."""

    def down_message(self, stack: str, is_gone: bool) -> str:
        """Return what the user is told after `down`."""
        return f"Stack {stack} is down."
