"""What a host's cloud tells it: the keys of its own identity, and notice that it is about to be taken away."""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Cause, Metadata

STOPPING_MAINTENANCE_EVENT = "TERMINATE_ON_HOST_MAINTENANCE"
_SPOT_NOTICE = "spot/instance-action"
_SHUTDOWN_MARK = "/run/podlaunch/shutting-down"  # left by a TPU's boot script, which delays the shutdown
_POLL_SECONDS = 1
_FAILURES_BEFORE_WARNING = 10
UPLOAD_SECONDS = 1800  # for hashing and uploading the last save, when the end is known in advance


@dataclass(frozen=True)
class Notice:
    cause: Cause
    message: str
    save_seconds: float = math.inf  # the longest that a save may take, so that time is left to upload it


_EC2_PREEMPTION = Notice("preemption", "the host is being preempted", 90)  # of two minutes
_TPU_PREEMPTION = Notice("preemption", "the host is being preempted", 20)  # of the 30 s that the shutdown may take
_SHUTDOWN = Notice("maintenance", "the host is shutting down", _TPU_PREEMPTION.save_seconds)
_MAINTENANCE = Notice("maintenance", "the host is about to be stopped for maintenance")
_END_OF_BLOCK = Notice("reservation", "the host's Capacity Block is about to end")


def own_keys(metadata: Metadata) -> dict[str, str]:
    if metadata.cloud == "tpu":
        return {"token": json.loads(_ask(metadata, "instance/service-accounts/default/token"))["access_token"]}
    role = _ask(metadata, "iam/security-credentials/").split()[0]
    keys = json.loads(_ask(metadata, f"iam/security-credentials/{role}"))
    return {"access_key_id": keys["AccessKeyId"], "secret_access_key": keys["SecretAccessKey"], "token": keys["Token"]}


class Notices:
    """Watches for the cloud's notice that it will stop this host. `notice` is the most urgent one so far."""

    def __init__(self, metadata: Metadata | None, save_seconds: float, warn: Callable[[str], None]) -> None:
        self.notice: Notice | None = None
        self._metadata = metadata
        self._warn = warn
        self._failures: dict[str, int] = {}
        self._save_at = math.inf
        if metadata and metadata.terminates_at is not None:
            # A job that starts late still gets half of the time that is left.
            lead = min(save_seconds + UPLOAD_SECONDS, (metadata.terminates_at - time.time()) / 2)
            self._save_at = metadata.terminates_at - lead

    def start(self) -> None:
        if self._metadata:
            threading.Thread(target=self._keep_polling, daemon=True).start()

    def poll(self) -> None:
        """Look for a notice once."""
        assert self._metadata
        if self._metadata.cloud == "tpu":
            if self._read("instance/preempted") == "TRUE":
                self.notice = _TPU_PREEMPTION
            elif os.path.exists(os.environ.get("PODLAUNCH_ROOT", "") + _SHUTDOWN_MARK):
                self.notice = _SHUTDOWN
            elif not self.notice and self._read("instance/maintenance-event") == STOPPING_MAINTENANCE_EVENT:
                self.notice = _MAINTENANCE
        elif "action" in self._read(_SPOT_NOTICE):
            self.notice = _EC2_PREEMPTION
        if not self.notice and time.time() >= self._save_at:
            self.notice = _END_OF_BLOCK

    def _keep_polling(self) -> None:
        while True:
            self.poll()
            time.sleep(_POLL_SECONDS)

    def _read(self, path: str) -> str:
        """Return a key's value, or "" if it cannot be read. The user is warned if that keeps happening."""
        import http.client
        import urllib.error

        assert self._metadata
        try:
            value = _ask(self._metadata, path).strip()
        except (OSError, ValueError, http.client.HTTPException) as error:
            is_missing = isinstance(error, urllib.error.HTTPError) and error.code == 404
            if not (is_missing and str(getattr(error, "url", "")).endswith(_SPOT_NOTICE)):  # EC2's way to say "none"
                self._failures[path] = self._failures.get(path, 0) + 1
                if self._failures[path] == _FAILURES_BEFORE_WARNING:
                    self._warn(f"the metadata key {path} cannot be read, so a notice there gets no last save: {error}")
                return ""
            value = ""
        self._failures[path] = 0
        return value


def _ask(metadata: Metadata, path: str) -> str:
    if metadata.cloud == "tpu":
        return _request(f"{metadata.url}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"})
    token = _request(f"{metadata.url}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    return _request(f"{metadata.url}/latest/meta-data/{path}", {"X-aws-ec2-metadata-token": token})


def _request(url: str, headers: dict[str, str], method: str = "GET") -> str:
    import urllib.request  # slow to import, and most agents never ask

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the server is never behind a proxy
    with direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=5) as answer:
        return str(answer.read(1 << 16).decode())
