"""Gets a run's inputs onto its hosts, from buckets where it can, and sees that the disks have room."""

from pathlib import Path

from podlaunch.deploy import bundles, wheelhouse
from podlaunch.deploy.bundles import Bundle
from podlaunch.deploy.environments import Pinned, WheelSupply
from podlaunch.errors import HostError, RefusedError
from podlaunch.progress import Event, Report, size_text
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage import staged_inputs
from podlaunch.runs.storage.host_fetch import HostFetch
from podlaunch.sizing.needs import SAVES_ON_A_HOST
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.locations import is_url
from podlaunch_payload.store.commits import Commit


class Supply:
    def __init__(self, run: RunRecord, hosts: list[Remote], errands: HostFetch) -> None:
        self._run, self._hosts, self._errands = run, hosts, errands

    def place(self, name: str, bundle: Bundle, targets: list[Path]) -> None:
        run, is_own = self._run, not is_url(bundle.root)
        url = staged_inputs.url_of(staged_inputs.root_of(run), bundle) if is_own and run.header.bucket else bundle.root
        try:
            if is_url(url):
                access, keys = self._errands.access(self._hosts, url), dict.fromkeys(bundle.entries, "")
                on_each(
                    self._hosts, lambda remote: self._errands.fetch(remote, access, keys, targets[remote.worker], name)
                )
                return
        except HostError as error:
            if error.cause != "mismatch":
                raise
            if not is_own:
                raise RefusedError(f"{name} is no longer what the run began with. {error}. Put it back.") from None
        on_each(self._hosts, lambda remote: bundles.place_in(remote, name, bundle, targets[remote.worker], run.report))

    def wheels(self, pinned: Pinned) -> list[Path]:
        run = self._run
        bundle = wheelhouse.gather(pinned.lock, pinned.python, self._hosts[0].cluster.platform, run.report)
        if run.header.bucket:
            staged_inputs.stage(staged_inputs.root_of(run), run.header.profile, {"the environment": bundle}, run.report)
        targets = [remote.host.folders.input(bundle.digest) for remote in self._hosts]
        self.place("the environment", bundle, targets)
        return targets


def wheels_over_ssh(hosts: list[Remote], report: Report) -> WheelSupply:
    """For the agent's own packages, without which a host cannot read a bucket."""

    def supply(pinned: Pinned) -> list[Path]:
        bundle = wheelhouse.gather(pinned.lock, pinned.python, hosts[0].cluster.platform, report)
        targets = [remote.host.folders.input(bundle.digest) for remote in hosts]
        on_each(hosts, lambda remote: bundles.place_in(remote, "packages", bundle, targets[remote.worker], report))
        return targets

    return supply


def refuse_without_room(remote: Remote, sizes: dict[str, int], what: str) -> None:
    """`sizes` are by path. Files that are there already take no more."""
    root = remote.host.folders.root
    space = remote.call(filesystem.space, root=str(root), sizes=sizes)
    free, needed = space["free"], space["needed"]
    needed += files.LEAST_FREE_BYTES
    if free < needed:
        raise RefusedError(
            f"{remote.label} has {size_text(free)} free under {root}, and needs {size_text(needed)} for "
            f"{what}. Free some space there, or use a stack with a larger scratch disk."
        )


def check_room(hosts: list[Remote], inputs: dict[str, Bundle]) -> None:
    def check(remote: Remote) -> None:
        folder_of = remote.host.folders.input
        sizes = {
            str(folder_of(each.digest) / entry.path): entry.size for each in inputs.values() for entry in each.entries
        }
        refuse_without_room(remote, sizes, "the job and its inputs")

    on_each(hosts, check)


def check_room_for_saves(run: RunRecord, stored: Definition, hosts: list[Remote], commit: Commit | None) -> None:
    """Refuses if not even one save fits, and warns if fewer than are kept do."""
    if not (size := commit.size if commit else stored.estimate and stored.estimate.checkpoint_bytes):
        return
    places = [(f"{remote.label}, under {remote.host.folders.root},", remote) for remote in hosts]
    free = on_each(hosts, lambda remote: remote.free_bytes(remote.host.folders.root))
    disks = [(place, room, size // len(hosts), SAVES_ON_A_HOST) for (place, _), room in zip(places, free, strict=True)]
    if not run.header.bucket:
        more = stored.job.checkpoints.keep + 1 - bool(commit)
        disks.append((f"this machine, under {run.mirror.root},", files.free_bytes(run.mirror.root), size, more))
    for place, room, share, count in disks:
        lack = f"{place} has {size_text(room)} free, and a checkpoint takes about {size_text(share)} there"
        if room < share:
            raise RefusedError(f"{lack}. Free some space, or use a larger disk.")
        if room < count * share:
            run.report(Event("warning", f"{lack}. Up to {count} may be there at once"))
