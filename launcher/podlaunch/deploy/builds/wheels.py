"""The wheels that hosts have built, as this machine keeps them."""

from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch.deploy.bundles import Bundle
from podlaunch.deploy.hashing import hash_of
from podlaunch_payload import records
from podlaunch_payload.helper import files


@dataclass(frozen=True)
class BuiltWheel:
    package: str
    key: str  # of its build
    file: files.Entry

    @property
    def folder(self) -> Path:
        return folder_of(self.key)

    @property
    def bundle(self) -> Bundle:
        return Bundle(str(self.folder), [self.file], is_single_file=True)


def folder_of(key: str) -> Path:
    return paths.cache() / "built-wheels" / key


def cached(key: str) -> BuiltWheel | None:
    """Return the wheel that this machine has under a key, unless its file is missing or has changed."""
    wheel = records.load_if_present(BuiltWheel, folder_of(key) / "wheel.json")
    return wheel if wheel and files.status_if_held(wheel.folder / wheel.file.path, wheel.file, hash_of) else None


def keep(wheel: BuiltWheel) -> None:
    """Record a wheel whose file is in its folder."""
    records.save(wheel.folder / "wheel.json", wheel)
