"""Keeps the wheels that hosts have built in a run's bucket, for other runs and other machines."""

from podlaunch.deploy.builds import wheels
from podlaunch.deploy.builds.wheels import BuiltWheel
from podlaunch.errors import InputError, StoreError
from podlaunch.progress import Event, Meter
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.table import storage_of
from podlaunch_payload import records
from podlaunch_payload.helper.files import MismatchError

_RECORDS = "built-wheels"


class BucketWheels:
    """A wheel is staged like an input, and a record under its key names it. A run without a bucket keeps none."""

    def __init__(self, run: RunRecord) -> None:
        self._storage, self._profile, self._report = storage_of(run), run.header.profile, run.report
        self._url = self._storage.staged_url(_RECORDS)

    def fetch(self, key: str) -> BuiltWheel | None:
        """Bring the wheel of this key into this machine's cache, if the bucket has one."""
        if not self._url:
            return None
        from podlaunch.providers import buckets

        index = buckets.open_store(self._url, self._profile)
        if not (raw := index.read(f"{key}.json")):
            return None
        try:
            stored = records.decode(BuiltWheel, raw, index.where(f"{key}.json"))
            wheel = BuiltWheel(stored.package, key, stored.file)
            staged = buckets.open_store(self._storage.input_location(wheel.bundle), self._profile)
            staged.on_bytes = Meter(self._report, wheel.package, wheel.file.size, None).add
            staged.fetch("", [wheel.file], wheel.folder)
        except (records.RecordError, MismatchError) as error:
            self._report(Event("warning", f"the wheel {key} in the bucket is damaged, so it is built again: {error}"))
            index.delete(f"{key}.json")
            return None
        wheels.keep(wheel)
        return wheel

    def keep(self, wheel: BuiltWheel) -> None:
        """Upload a wheel that the bucket lacks. If that fails, the hosts get it from this machine."""
        if not self._url:
            return
        from podlaunch.providers import buckets

        try:
            self._storage.stage({wheel.package: wheel.bundle}, self._report)
            buckets.open_store(self._url, self._profile).create(f"{wheel.key}.json", records.encode(wheel))
        except (StoreError, InputError) as error:
            self._report(Event("warning", f"the wheel of {wheel.package} could not be kept in the bucket: {error}"))
