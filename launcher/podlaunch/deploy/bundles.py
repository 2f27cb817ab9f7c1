"""Bundles are sets of files that are named by their content: the job's code, the payload, and each input."""

import dataclasses
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from podlaunch import paths
from podlaunch.deploy.hashing import hash_of
from podlaunch.errors import HostError, InputError
from podlaunch.progress import Meter, Report, ignore
from podlaunch.ssh.remote import Remote
from podlaunch.ssh.transfer import Sources, upload
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.helper.files import Entry
from podlaunch_payload.locations import is_url
from podlaunch_payload.train.data import globs
from podlaunch_payload.train.data.formats.folders import may_hold_rows


@dataclass(frozen=True)
class Bundle:
    """Files below `root`, which is a folder of this machine or a bucket's URL."""

    root: str
    entries: list[Entry]
    is_single_file: bool = False
    pattern: str = ""  # of the glob that chose the entries. A host has no other files there, so it finds the same.

    @property
    def digest(self) -> str:
        listing = [(entry.path, entry.sha256, entry.mode & 0o100) for entry in self.entries]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()[:24]

    @property
    def location(self) -> str:
        """Return the input's path relative to a host's folder of inputs."""
        inner = self.entries[0].path if self.is_single_file else self.pattern
        return f"{self.digest}/{inner}" if inner else self.digest


def of_paths(root: Path, relatives: list[str]) -> Bundle:
    return Bundle(str(root), [files.describe_file(f"{root}/{relative}", relative, hash_of) for relative in relatives])


def of_input(path: Path) -> Bundle:
    """Return the bundle of a file, or of a folder without its `.git` and `.env`."""
    if path.is_dir():
        return of_paths(path, list(files.walk(path, lambda relative: Path(relative).name in (".git", ".env"))))
    return Bundle(str(path.parent), [files.describe_file(path, path.name, hash_of)], is_single_file=True)


def of_url(name: str, url: str, profile: str) -> Bundle:
    """Return the bundle of an object in a bucket, or of all objects below a prefix, as they are now."""
    from podlaunch.providers import buckets

    scheme, _, bucket, *rest = url.split("/", 3)
    store, key = buckets.open_store(f"{scheme}//{bucket}", profile), "".join(rest)
    listed = store.listing(key)
    # Consoles mark a folder with an empty object of its name.
    folders = {"", *(str(parent) for entry in listed for parent in Path(entry.path).parents)}
    if entries := [entry for entry in listed if entry.path not in folders]:
        return Bundle(url, entries)
    if key and (entry_of_key := store.describe(key)):
        folder, _, own_name = url.rpartition("/")
        return Bundle(folder, [dataclasses.replace(entry_of_key, path=own_name)], is_single_file=True)
    raise InputError(f"{name}: there is nothing at {url}. Check its spelling.")


def of_data(name: str, location: str, profile: str) -> Bundle:
    """Return the bundle of a path or URL of training data, which may be a glob."""
    if is_url(location):
        try:
            return of_url(name, location, profile)
        except InputError:
            if not (glob := globs.of_url(location)):
                raise
        return _of_bucket_glob(name, glob, profile)
    if glob := globs.of_path(location):
        relatives = [str(path.relative_to(glob.root)) for path in globs.select(glob).chosen]
        return dataclasses.replace(of_paths(Path(glob.root), relatives), pattern=glob.pattern)
    return of_input(Path(location))


def _of_bucket_glob(name: str, glob: globs.Glob, profile: str) -> Bundle:
    entries = matched_entries(glob, of_url(name, glob.root, profile).entries)
    if not any(may_hold_rows(entry.path) and not entry.is_folder for entry in entries):
        raise InputError(f"{name}: {globs.no_match(glob, [Path(entry.path) for entry in entries])}")
    return Bundle(glob.root, entries, pattern=glob.pattern)


def matched_entries(glob: globs.Glob, listed: list[Entry]) -> list[Entry]:
    """Return the files of a bucket's listing that a glob matches, and then the folders that it matches and skips.

    Each of those is an empty folder in a copy, so that whoever reads the copy warns of it as of a local one.
    """
    folders = sorted({str(parent) for entry in listed for parent in Path(entry.path).parents[:-1]})
    skipped = [folder for folder in folders if glob.matches(folder) and not glob.may_match_below(folder)]
    matched = [entry for entry in listed if glob.matches(entry.path)]
    return matched + [Entry(f"{folder}/", 0, "", 0o755) for folder in skipped]


def copy_here(name: str, bundle: Bundle, entries: list[Entry], profile: str, report: Report) -> Path:
    """Download `entries` of a bundle in a bucket into this machine's cache, and return the copy's path."""
    from podlaunch.providers import buckets

    store, home = buckets.open_store(bundle.root, profile), paths.cache() / "from-buckets"
    store.on_bytes = Meter(report, name, sum(entry.size for entry in entries), None).add
    store.fetch("", entries, home / bundle.digest)
    return home / bundle.location


def of_payload() -> Bundle:
    """Return the bundle of podlaunch's own code for the hosts."""
    package = paths.payload()
    sources = files.walk(package, lambda relative: Path(relative).name in ("__pycache__", "recipes"))
    return of_paths(package.parent, [f"{package.name}/{relative}" for relative in sources])


def snapshot(root: Path, relatives: list[str], target: Path) -> Bundle:
    """Copy the files to `target` and return their bundle, so that later edits cannot change what a run uses."""
    target.mkdir(parents=True, exist_ok=True)
    for relative in relatives:
        (target / relative if relative.endswith("/") else (target / relative).parent).mkdir(parents=True, exist_ok=True)
        if not relative.endswith("/"):
            shutil.copy(root / relative, target / relative)
    return of_paths(target, relatives)


def place_payload(remote: Remote, payload: Bundle) -> None:
    """Send the payload to a host, unless the host already has this version."""
    target = remote.host.folders.payload(payload.digest)
    if not remote.call(filesystem.kind_of, path=str(target)):
        send_contents(remote, payload, ignore)
        assemble(remote, payload, target)


def send_contents(remote: Remote, bundle: Bundle, report: Report) -> None:
    """Upload the files whose content the host does not have yet, each named by its hash."""
    by_hash = {
        Entry(entry.sha256, entry.size, entry.sha256, 0o600): f"{bundle.root}/{entry.path}"
        for entry in bundle.entries
        if not entry.is_folder
    }
    upload(remote, Sources(by_hash), remote.host.folders.blobs, "code", report)


def assemble(remote: Remote, bundle: Bundle, target: Path) -> None:
    """Build a private copy of the bundle's tree on a host, from the contents that `send_contents` uploaded."""
    entries = [entry.fields() for entry in bundle.entries]
    remote.call(filesystem.assemble, blobs=str(remote.host.folders.blobs), target=str(target), entries=entries)


def place_in(remote: Remote, name: str, bundle: Bundle, target: Path, report: Report) -> None:
    """Upload an input to `target` on a host. Raise InputError if its files have changed since the run began."""
    remote.call(filesystem.make_private_folder, path=str(target))
    try:
        upload(remote, {entry: Path(bundle.root) / entry.path for entry in bundle.entries}, target, name, report)
    except (HostError, files.MismatchError, FileNotFoundError) as error:
        if isinstance(error, HostError) and error.cause != "mismatch":
            raise
        raise InputError(
            f"{name}: {bundle.root} no longer has what the run began with, and {remote.label} has no copy ({error}) "
            "Put the original back, or start a new run."
        ) from None
