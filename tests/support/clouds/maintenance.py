"""What Google does to a TPU that is in use: host maintenance, and a preemption that comes with no notice."""

import time

from support.waiting import wait_for

# A spot VM gets this long between the soft and the hard power-off, and by default no notice before that:
# Scheduling.skipGuestOsShutdown in the Compute Engine API.
HARD_OFF_SECONDS = 30


class Maintenance:
    """One host maintenance event. A TPU cannot migrate live, so its workers are stopped.

    The slice is "rescheduled as soon as possible to another eligible set of hosts", which can take "up to a few hours":
    cloud.google.com/tpu/docs/manually-start-maintenance.
    """

    def __init__(self, world):
        self._world, self._google = world, world.google
        (self._path,) = self._google.nodes

    def announce(self):
        """The key changes ahead of the event: cloud.google.com/compute/docs/metadata/getting-live-migration-notice."""
        self._world.metadata.maintenance_event = "TERMINATE_ON_HOST_MAINTENANCE"

    def begin(self):
        self._google.set_maintenance(self._path, True)
        for host in self._google.hosts[self._path]:
            host.power_off()
        self._world.metadata.maintenance_event = "NONE"

    def end_on_other_hosts(self):
        """The worst case: other addresses, other host keys and empty disks, of which Pulumi's state knows nothing."""
        node = self._google.nodes[self._path]
        node_id = node.id
        with self._world.lock:
            self._google.create_node(self._path, node)
            node.id = node_id
            self._google.set_maintenance(self._path, False)

    def end_in_place(self):
        """The workers boot again, and Google runs the startup script at every boot."""
        script = self._google.nodes[self._path].metadata["startup-script"]
        for host in self._google.hosts[self._path]:
            host.machine.reboot()
            host.is_on = True
            self._world.boot(host, lambda machine: machine.boot(script))
        self._google.set_maintenance(self._path, False)


def shut_down(hosts, is_done):
    """Press each worker's ACPI power button. systemd ends every session as soon as logind's delay is over.

    A delay that lasts until the hard power-off ends when `is_done` instead, so that no test depends on the speed of
    this machine.
    """
    delay = min(host.machine.press_power_button() for host in hosts)
    if delay >= HARD_OFF_SECONDS:
        wait_for(is_done, "the last save")
    else:
        time.sleep(delay)
    for host in hosts:
        host.end_sessions()


def preempt_without_notice(world, is_done):
    """Set `instance/preempted` and shut the workers down, at the same moment."""
    (path,) = world.google.nodes
    world.metadata.has_notice = True
    shut_down(world.google.hosts[path], is_done)
    world.google.preempt(path)
    world.metadata.has_notice = False
