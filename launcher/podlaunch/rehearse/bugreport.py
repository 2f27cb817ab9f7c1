"""The one file that a rehearsal on real hosts leaves, for a user to attach to a bug report."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import platform
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podlaunch.checklist import Check, Checklist
from podlaunch.deploy import locks
from podlaunch.deploy.environments import Pinned
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Event, Report
from podlaunch.runs.record import RunRecord
from podlaunch.runs.results import follow
from podlaunch.spec import secret_names
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, try_each
from podlaunch_payload.agent.masking import Masker
from podlaunch_payload.helper import files
from podlaunch_payload.helper.facts import collect_facts

_LOG_LINES = 300
_OWN_PACKAGES = ("podlaunch", "pulumi", "pulumi-aws", "pulumi-gcp", "boto3", "fabric", "paramiko", "obstore", "uv")
_HOST_FACTS = ("platform", "gpus", "gpu_bytes", "tpu_chips", "memory", "cores", "disks")
_STACK_FACTS = ("stack", "kind", "accelerator", "device_name", "zone", "price_per_hour", "idle_minutes")
_SYSTEM_COMMAND = "uname -srm; grep PRETTY_NAME /etc/os-release; getconf GNU_LIBC_VERSION; python3 -V; ulimit -l"
# If only a variable's name suggests a secret, a value shorter than this, such as 1 or true, is taken for a switch.
_SHORTEST_GUESSED_SECRET = 8


class BugReport:
    """Collects a rehearsal's events, logs and facts, and writes them without secrets.

    It is also a `Report`, which records each event and passes it on.
    """

    def __init__(self, path: Path, job: Job, report: Report) -> None:
        """Raise InputError now, before any host is paid for, if the file could not be written later."""
        self.path = path
        self._job, self._report = job, report
        self._began = time.time()
        self._events: list[Event] = []
        self._hosts: list[dict[str, Any]] = []
        self._packages: list[str] = []
        self._logs: dict[str, list[str]] = {}
        _require_writable(path)

    def __call__(self, event: Event) -> None:
        self._events.append(event)
        self._report(event)

    def add_hosts(self, hosts: list[Remote]) -> None:
        def describe(remote: Remote) -> dict[str, Any]:
            facts = dict(remote.call(collect_facts))
            system = remote.run(["sh", "-c", _SYSTEM_COMMAND], timeout=60).text.splitlines()
            return {name: facts[name] for name in _HOST_FACTS} | {"system": system}

        outcomes = try_each(hosts, describe)
        self._hosts = [{"error": str(facts)} if isinstance(facts, LaunchError) else facts for facts in outcomes]

    def add_environment(self, pinned: Pinned) -> None:
        self._packages = [f"python {pinned.python}", *(f"{pin.name} {pin.version}" for pin in locks.parse(pinned.lock))]

    def add_run(self, run: RunRecord) -> None:
        """Copy the run's events and the end of each log. Call this before the run is removed."""
        logs = {f"worker {worker}": run.log(worker) for worker in range(run.header.workers)}
        for name, path in (logs | {"controller": run.controller_log}).items():
            if path.exists():
                self._logs[name] = path.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        shown = {(event.time, event.message) for event in self._events}
        run_events = follow.Tail(run.events).events()
        self._events += [event for event in run_events if (event.time, event.message) not in shown]

    def write(self, cluster: Cluster, checks: list[Check]) -> None:
        stack = {name: getattr(cluster, name) for name in _STACK_FACTS}
        content = {
            "ok": Checklist.of(checks).ok,
            "began": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._began)),
            "seconds": round(time.time() - self._began),
            "launcher": {"system": platform.platform(), "python": platform.python_version(), "packages": _versions()},
            "stack": stack | {"hosts": self._hosts},
            "job": self._job.model_dump(mode="json", exclude_defaults=True),
            "checks": [dataclasses.asdict(check) for check in checks],
            "events": [self._line_of(event) for event in sorted(self._events, key=lambda event: event.time)],
            "logs": self._logs,
            "packages": self._packages,
        }
        hidden = without_secrets(content, self._job, cluster)
        files.write_atomically(self.path, (json.dumps(hidden, indent=2) + "\n").encode())

    def _line_of(self, event: Event) -> str:
        where = "" if event.worker is None else f"worker {event.worker}: "
        return f"{event.time - self._began:7.1f} s  {event.kind}: {where}{event.message}"


def _require_writable(path: Path) -> None:
    """Raise InputError if the report cannot go to `path`, or would replace anything but an earlier report."""
    advice = "Name another file with --report."
    if path.exists() and not _is_a_report(path):
        raise InputError(f"the report would replace {path}, which is not an earlier report. {advice}")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
    except OSError as error:
        raise InputError(f"the report cannot be written to {path}: {error.strerror}. {advice}") from error


def _is_a_report(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and {"launcher", "checks"} <= content.keys()


def without_secrets(content: Any, job: Job, cluster: Cluster) -> Any:
    """Return JSON data with secrets masked, and with the hosts' public addresses and the user's home left out."""
    masker = Masker(_secrets_of(job))
    places = {host.route.address: f"<worker {worker}>" for worker, host in enumerate(cluster.hosts)}
    places |= {str(Path.home()): "~"}
    named = "|".join(re.escape(place) for place in places if len(place) > 1)
    # Match whole addresses and paths only, so that 10.0.0.1 does not match within 10.0.0.12.
    pattern = re.compile(rf"(?<![\w.-])(?:{named})(?![\w-]|\.\w)")

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {hide(key): hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [hide(item) for item in value]
        if not isinstance(value, str):
            return value
        return pattern.sub(lambda match: places.get(match[0], ""), masker.mask(value))

    # Mask by value first. Masking by name truncates long text, which could cut a secret in two.
    return secret_names.masked(hide(content))


def _secrets_of(job: Job) -> Iterator[str]:
    """Yield every value that is known or likely to be a secret, wherever a program may have printed it."""
    yield from (os.environ.get(name, "") for name in job.secrets)
    flags = [*itertools.pairwise(job.args), *(arg.partition("=")[::2] for arg in job.args)]
    settings = [pair for pair in (job.train.args if job.train else {}).items() if isinstance(pair[1], str)]
    for name, value in (*os.environ.items(), *job.env.items(), *flags, *settings):
        has_password = "://" in value and "@" in value
        if (secret_names.is_secret(name) and len(value) >= _SHORTEST_GUESSED_SECRET) or has_password:
            yield value
    with contextlib.suppress(InputError):  # if pip's settings cannot be read, none of them was used
        yield from read_sources().confidential


def _versions() -> dict[str, str]:
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in importlib.metadata.distributions()}
    return {name: installed[name] for name in _OWN_PACKAGES if name in installed}
