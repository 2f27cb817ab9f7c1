"""Asks the cloud's metadata server for the host's own keys, and for notice that the host is about to be stopped."""

import json
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from podlaunch_payload.agent.protocol import Cause
from podlaunch_payload.store.access import Metadata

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


_AMAZON_PREEMPTION = Notice("preemption", "the host is being preempted", 90)  # of the two minutes that AWS gives
_GOOGLE_PREEMPTION = Notice("preemption", "the host is being preempted", 20)  # of the 30 s that the shutdown may take
_SHUTDOWN = Notice("maintenance", "the host is shutting down", _GOOGLE_PREEMPTION.save_seconds)
_MAINTENANCE = Notice("maintenance", "the host is about to be stopped for maintenance")
_END_OF_BLOCK = Notice("reservation", "the host's Capacity Block is about to end")


class MetadataServer(ABC):
    """The server that a cloud runs for each of its hosts."""

    def __init__(self, url: str) -> None:
        self._url = url

    @abstractmethod
    def get(self, path: str) -> str:
        """Return the value of a metadata key."""

    @abstractmethod
    def own_keys(self) -> dict[str, str]:
        """Return the keys to buckets of the host's own identity."""

    @abstractmethod
    def notice(self, read: Callable[[str], str], earlier: Notice | None) -> Notice | None:
        """Return the most urgent notice so far. `read` is like `get`, but returns "" for a key that fails."""


class AmazonServer(MetadataServer):
    def get(self, path: str) -> str:
        import urllib.error

        token = _request(f"{self._url}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
        try:
            return _request(f"{self._url}/latest/meta-data/{path}", {"X-aws-ec2-metadata-token": token})
        except urllib.error.HTTPError as error:
            if error.code == 404 and path == _SPOT_NOTICE:  # this key exists only while there is a notice
                return ""
            raise

    def own_keys(self) -> dict[str, str]:
        role = self.get("iam/security-credentials/").split()[0]
        keys = json.loads(self.get(f"iam/security-credentials/{role}"))
        return {
            "access_key_id": keys["AccessKeyId"],
            "secret_access_key": keys["SecretAccessKey"],
            "token": keys["Token"],
        }

    def notice(self, read: Callable[[str], str], earlier: Notice | None) -> Notice | None:
        return _AMAZON_PREEMPTION if "action" in read(_SPOT_NOTICE) else earlier


class GoogleServer(MetadataServer):
    def get(self, path: str) -> str:
        return _request(f"{self._url}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"})

    def own_keys(self) -> dict[str, str]:
        return {"token": json.loads(self.get("instance/service-accounts/default/token"))["access_token"]}

    def notice(self, read: Callable[[str], str], earlier: Notice | None) -> Notice | None:
        if read("instance/preempted") == "TRUE":
            return _GOOGLE_PREEMPTION
        if os.path.exists(os.environ.get("PODLAUNCH_ROOT", "") + _SHUTDOWN_MARK):
            return _SHUTDOWN
        if not earlier and read("instance/maintenance-event") == STOPPING_MAINTENANCE_EVENT:
            return _MAINTENANCE
        return earlier


# By `Metadata.cloud`, a stored name: "ec2" means AWS and "tpu" means Google Cloud, whatever the kind of host.
SERVERS: dict[str, type[MetadataServer]] = {"ec2": AmazonServer, "tpu": GoogleServer}


def server_of(metadata: Metadata) -> MetadataServer:
    return SERVERS[metadata.cloud](metadata.url)


class Notices:
    """Watches for the cloud's notice that it will stop this host. `notice` is the most urgent one so far."""

    def __init__(self, metadata: Metadata | None, save_seconds: float, warn: Callable[[str], None]) -> None:
        self.notice: Notice | None = None
        self._server = server_of(metadata) if metadata else None
        self._warn = warn
        self._failures: dict[str, int] = {}
        self._save_at = math.inf
        if metadata and metadata.terminates_at is not None:
            # A job that starts late still gets half of the time that is left.
            lead = min(save_seconds + UPLOAD_SECONDS, (metadata.terminates_at - time.time()) / 2)
            self._save_at = metadata.terminates_at - lead

    def start(self) -> None:
        if self._server:
            threading.Thread(target=self._keep_polling, daemon=True).start()

    def poll(self) -> None:
        """Look for a notice once."""
        assert self._server
        self.notice = self._server.notice(self._read, self.notice)
        if not self.notice and time.time() >= self._save_at:
            self.notice = _END_OF_BLOCK

    def _keep_polling(self) -> None:
        while True:
            self.poll()
            time.sleep(_POLL_SECONDS)

    def _read(self, path: str) -> str:
        """Return a key's value, or "" if it cannot be read. The user is warned if that keeps happening."""
        import http.client

        assert self._server
        try:
            value = self._server.get(path).strip()
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._failures[path] = self._failures.get(path, 0) + 1
            if self._failures[path] == _FAILURES_BEFORE_WARNING:
                self._warn(f"the metadata key {path} cannot be read, so a notice there gets no last save: {error}")
            return ""
        self._failures[path] = 0
        return value


def _request(url: str, headers: dict[str, str], method: str = "GET") -> str:
    import urllib.request  # slow to import, and most agents never ask

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the server is never behind a proxy
    with direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=5) as answer:
        return str(answer.read(1 << 16).decode())
