"""Has hosts deal with buckets directly: by their own identity where that is let in, and else with lent keys."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path

from podlaunch.engines.plan import Deployment
from podlaunch.errors import HostError, LaunchError
from podlaunch.progress import Event, Meter, Report
from podlaunch.provision import spot
from podlaunch.runs import clocks
from podlaunch.ssh.remote import Remote, on_each, try_each
from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import MISMATCH_EXIT_CODE, BucketAccess, Fetch
from podlaunch_payload.helper import filesystem
from podlaunch_payload.helper.files import Entry

_RENEW_SECONDS = 600
_SCHEMES = {"ec2": "s3", "tpu": "gs"}


class HostFetch:
    def __init__(self, folders: list[AttemptFolder], deployment: Deployment, profile: str, report: Report) -> None:
        self._folders, self._deployment, self._profile, self._report = folders, deployment, profile, report
        self._loans: dict[str, tuple[float, str]] = {}
        self._told: set[str] = set()
        self._lent: dict[tuple[int, str], float] = {}

    def access(self, hosts: list[Remote], url: str, for_writing: bool = False) -> BucketAccess:
        """Raises unless every host can use it."""
        from podlaunch.providers import buckets

        lent, identity = buckets.access_to(url, self._profile), spot.metadata_of(hosts[0].cluster)
        if identity and _SCHEMES[identity.cloud] == lent.scheme:
            own = Fetch(dataclasses.replace(lent, identity=identity), for_writing=for_writing)
            refusal = next(filter(None, try_each(hosts, lambda remote: self._run(remote, own))), None)
            if not isinstance(refusal, HostError):
                return own.access
            self._report(Event("detail", f"the hosts' own identity is not let in, so they borrow yours. {refusal}"))
        on_each(hosts, lambda remote: self._run(remote, Fetch(lent, for_writing=for_writing)))
        if not hosts[0].cluster.is_this_machine and lent.scheme not in self._told:
            self._told.add(lent.scheme)
            self._report(
                Event("warning", f"to reach {url}, the hosts get keys lent by this machine. {self._terms(lent)}")
            )
        return lent

    def _terms(self, access: BucketAccess) -> str:
        if "token" not in json.loads(self._loans[access.scheme][1]):
            return "They are your own, and do not expire"
        longest = "an hour" if access.scheme == "gs" else "12 hours"
        return f"They have all your rights, and without it last {longest} at most"

    def fetch(self, remote: Remote, access: BucketAccess, keys: Mapping[Entry, str], target: Path, what: str) -> None:
        """Each file comes with the prefix that it lies below."""
        parts: dict[str, list[Entry]] = {}
        for entry, prefix in keys.items():
            parts.setdefault(prefix, []).append(entry)
        remote.call(filesystem.make_private_folder, path=str(target))
        meter = Meter(self._report, what, sum(entry.size for entry in keys), remote.worker)
        self._run(remote, Fetch(access, str(target), parts), meter)

    def lend(self, remote: Remote, access: BucketAccess, again: bool = False) -> None:
        """Does nothing while the host's keys are fresh."""
        from podlaunch.providers import buckets

        if access.identity:
            return
        made, keys = self._loans.get(access.scheme, (-math.inf, ""))
        if clocks.uptime() - made > _RENEW_SECONDS:
            made, keys = self._loans[access.scheme] = clocks.uptime(), json.dumps(buckets.loan(access, self._profile))
        if again or self._lent.get((remote.worker, access.scheme)) != made:
            remote.call(filesystem.make_private_folder, path=str(loans := self._folders[remote.worker].loans))
            remote.write({str(loans / access.scheme): keys})
            self._lent[remote.worker, access.scheme] = made

    def recall(self, hosts: list[Remote]) -> None:
        def remove(remote: Remote) -> None:
            loans = self._folders[remote.worker].loans
            remote.call(filesystem.remove, folder=str(loans.parent), patterns=[loans.name])

        if self._lent:
            try_each(hosts, remove)
            self._lent.clear()

    def _run(self, remote: Remote, request: Fetch, meter: Meter | None = None) -> None:
        def follow(data: bytes, is_error: bool) -> None:
            if meter and not is_error:
                meter.add(sum(map(int, data.split())))
                with contextlib.suppress(LaunchError):
                    self.lend(remote, request.access)

        self.lend(remote, request.access)
        deployment, folder = self._deployment, str(self._folders[remote.worker].root)
        command = [str(deployment.agent_python(remote.host)), "-P", "-m", "podlaunch_payload.agent.fetching", folder]
        done = remote.run(command, records.encode(request), follow, env=deployment.payload_variables(remote.host))
        if done.exit_code:
            said = done.stderr.decode(errors="replace").strip()[-1000:]
            raise HostError(f"{remote.label}: {said}", "mismatch" if done.exit_code == MISMATCH_EXIT_CODE else "failed")
