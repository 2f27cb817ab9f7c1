"""Puts a run's inputs on its hosts, from buckets where it can, and checks that the disks have room."""

from pathlib import Path

from podlaunch.deploy import bundles, wheelhouse
from podlaunch.deploy.bundles import Bundle
from podlaunch.deploy.environments import Pinned, WheelSupply
from podlaunch.errors import HostError, RefusedError
from podlaunch.progress import Event, Report, size_text
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.host_fetch import HostFetch
from podlaunch.runs.storage.table import storage_of
from podlaunch.sizing.needs import MAX_SAVES_PER_HOST
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.locations import is_url
from podlaunch_payload.store.commits import Commit


class InputPlacer:
    """Puts inputs on the hosts of one attempt."""

    def __init__(self, run: RunRecord, hosts: list[Remote], fetcher: HostFetch) -> None:
        self._storage, self._report, self._hosts, self._fetcher = storage_of(run), run.report, hosts, fetcher

    def place(self, name: str, bundle: Bundle, targets: list[Path]) -> None:
        """Put an input in the folder `targets[worker]` on each host."""
        hosts, fetcher, location = self._hosts, self._fetcher, self._storage.input_location(bundle)
        try:
            if is_url(location):
                access, prefixes = fetcher.access(hosts, location), dict.fromkeys(bundle.entries, "")
                on_each(hosts, lambda remote: fetcher.fetch(remote, access, prefixes, targets[remote.worker], name))
                return
        except HostError as error:
            if error.cause != "mismatch":
                raise
            # A staged copy that is missing or damaged is replaced by the original, over SSH.
            if is_url(bundle.root):
                raise RefusedError(f"{name} is no longer what the run began with. {error}. Put it back.") from None
        on_each(hosts, lambda remote: bundles.place_in(remote, name, bundle, targets[remote.worker], self._report))

    def place_wheels(self, pinned: Pinned) -> list[Path]:
        """Put an environment's wheels on the hosts, and return their folder on each."""
        bundle = wheelhouse.gather(pinned.lock, pinned.python, self._hosts[0].cluster.platform, self._report)
        self._storage.stage({"the environment": bundle}, self._report)
        targets = [remote.host.folders.input(bundle.digest) for remote in self._hosts]
        self.place("the environment", bundle, targets)
        return targets


def wheels_over_ssh(hosts: list[Remote], report: Report) -> WheelSupply:
    """Return a supply that sends wheels over SSH. The agent's own need it, as a host reads buckets with them."""

    def supply(pinned: Pinned) -> list[Path]:
        bundle = wheelhouse.gather(pinned.lock, pinned.python, hosts[0].cluster.platform, report)
        targets = [remote.host.folders.input(bundle.digest) for remote in hosts]
        on_each(hosts, lambda remote: bundles.place_in(remote, "packages", bundle, targets[remote.worker], report))
        return targets

    return supply


def refuse_without_room(remote: Remote, sizes: dict[str, int], label: str) -> None:
    """Raise unless a host has room for files with these sizes, by path. Files that are there already need none."""
    root = remote.host.folders.root
    space = remote.call(filesystem.space, root=str(root), sizes=sizes)
    free, needed = space["free"], space["needed"] + files.LEAST_FREE_BYTES
    if free < needed:
        raise RefusedError(
            f"{remote.label} has {size_text(free)} free under {root}, and needs {size_text(needed)} for "
            f"{label}. Free some space there, or use a stack with a larger scratch disk."
        )


def check_room(hosts: list[Remote], inputs: dict[str, Bundle]) -> None:
    """Raise unless every host has room for the inputs."""
    entries = [(bundle.digest, entry) for bundle in inputs.values() for entry in bundle.entries]

    def check(remote: Remote) -> None:
        sizes = {str(remote.host.folders.input(digest) / entry.path): entry.size for digest, entry in entries}
        refuse_without_room(remote, sizes, "the job and its inputs")

    on_each(hosts, check)


def check_room_for_saves(run: RunRecord, definition: Definition, hosts: list[Remote], commit: Commit | None) -> None:
    """Raise if a disk has no room for one checkpoint, and warn if it has no room for all that are kept."""
    estimate = definition.estimate.checkpoint_bytes if definition.estimate else None
    size = commit.size if commit else estimate
    if not size:
        return
    places = [f"{remote.label}, under {remote.host.folders.root}," for remote in hosts]
    free = on_each(hosts, lambda remote: remote.free_bytes(remote.host.folders.root))
    disks = [(place, room, size // len(hosts), MAX_SAVES_PER_HOST) for place, room in zip(places, free, strict=True)]
    if folder := storage_of(run).checkpoint_folder:
        # A new checkpoint arrives before the oldest is pruned. The one being resumed is there already.
        more = definition.job.checkpoints.keep if commit else definition.job.checkpoints.keep + 1
        disks.append((f"this machine, under {folder},", files.free_bytes(folder), size, more))
    for place, room, share, count in disks:
        problem = f"{place} has {size_text(room)} free, and a checkpoint takes about {size_text(share)} there"
        if room < share:
            raise RefusedError(f"{problem}. Free some space, or use a larger disk.")
        if room < count * share:
            run.report(Event("warning", f"{problem}. Up to {count} may be there at once"))
