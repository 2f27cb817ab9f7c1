"""A store in S3 or Cloud Storage. Files are ordinary objects, and move in parts, within a bound on memory."""

import collections
import contextlib
import hashlib
import re
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import GCSStore, S3Store

from podlaunch_payload.errors import StoreError
from podlaunch_payload.helper import files, receiving
from podlaunch_payload.helper.files import Entry, MismatchError
from podlaunch_payload.store.access import BucketAccess

T = TypeVar("T")

# In place of a hash, for an object that somebody else put there.
ETAG = "etag:"
_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_BYTES_IN_FLIGHT = 80 << 20
_BLOCK_BYTES = 4 << 20  # of a download, which is held twice
_AT_ONCE = 12
_RETRIES: Any = {
    "max_retries": 5,
    "retry_timeout": timedelta(seconds=150),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 3},
}
_NOT_IN_A_KEY = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
# A percent sign that would read as the escape of one of those characters, or of such a sign.
_LOOKS_ESCAPED = re.compile(r"%(?=(25)*([01][0-9A-F]|7F|ED%[AB][0-9A-F]%[89AB][0-9A-F]))")


def open_objects(access: BucketAccess, keys: Callable[[], dict[str, str]]) -> Any:
    """Always with `keys`, since obstore would otherwise look for a metadata server."""

    def credential() -> Any:
        return {**keys(), "expires_at": datetime.now(UTC) + timedelta(minutes=6)}  # obstore asks again 5 before

    scheme, _, bucket, *rest = access.url.split("/", 3)
    settings: dict[str, Any] = {
        "prefix": "".join(rest).strip("/") or None,
        "client_options": {"allow_http": access.endpoint.startswith("http://"), "timeout": "300s"},
        "retry_config": _RETRIES,
        "credential_provider": credential,
    }
    if scheme == "s3:":
        given: Any = {"region": access.region, "endpoint": access.endpoint}
        return S3Store(bucket, **settings, **{name: value for name, value in given.items() if value})
    return GCSStore(bucket, **settings, **({"base_url": access.endpoint} if access.endpoint else {}))  # type: ignore[arg-type]


class BucketStore:
    """Any failure of the bucket is a StoreError."""

    def __init__(self, access: BucketAccess, keys: Callable[[], dict[str, str]], at_once: int = _AT_ONCE) -> None:
        """Over a slow link, too many requests `at_once` all time out."""
        self.url = access.url
        self.on_bytes: Callable[[int], object] = lambda _: None
        self._objects = open_objects(access, keys)
        self._at_once = at_once
        self._furthest: dict[str, int] = {}

    def where(self, key: str = "") -> str:
        return f"{self.url}/{key}".rstrip("/")

    def read(self, key: str) -> bytes | None:
        with self._asking("read", key), contextlib.suppress(FileNotFoundError):
            return bytes(self._objects.get(_name(key)).bytes())
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._asking("written", key):
            self._objects.put(_name(key), content, use_multipart=False)

    def create(self, key: str, content: bytes) -> bool:
        with self._asking("written", key), contextlib.suppress(exceptions.AlreadyExistsError):
            self._objects.put(_name(key), content, mode="create")
            return True
        return False

    def children(self, prefix: str = "") -> Iterator[str]:
        with self._asking("listed", prefix):
            found = self._objects.list_with_delimiter(_name(prefix) or None)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return (path.rstrip("/").rpartition("/")[2] for path in paths)

    def delete(self, key: str) -> None:
        def delete_one(name: str) -> None:
            with self._asking("deleted", name), contextlib.suppress(FileNotFoundError):
                self._objects.delete(name)

        _each(delete_one, [*(each["path"] for each in self._list(key)), *filter(None, [_name(key)])])

    def describe(self, key: str) -> Entry | None:
        with self._asking("read", key), contextlib.suppress(FileNotFoundError):
            return _entry_of(self._objects.head(_name(key)), _name(key))
        return None

    def listing(self, prefix: str = "") -> list[Entry]:
        return sorted((_entry_of(each, prefix) for each in self._list(prefix)), key=lambda entry: entry.path)

    def lacking(self, prefix: str, entries: list[Entry]) -> list[Entry]:
        sizes = {each["path"]: each["size"] for each in self._list(prefix)} if entries else {}
        return [each for each in entries if not each.is_folder and sizes.get(self._find(prefix, each)) != each.size]

    def holds(self, prefix: str, entry: Entry) -> bool:
        return self._has_bytes_of(self._find(prefix, entry), entry)

    def send(self, root: Path, entries: list[Entry], prefix: str) -> None:
        """Passes over what an earlier try has sent.

        A file that is not as its entry says never appears, and raises MismatchError or FileNotFoundError.
        """

        def send_one(entry: Entry) -> None:
            self.put(file_key(prefix, entry.path), _verified(root / entry.path, entry), entry.size)

        _small_ones_together(send_one, self.lacking(prefix, entries))

    def put(self, key: str, blocks: Iterator[bytes], size: int) -> None:
        failures: list[OSError] = []

        def counted() -> Iterator[bytes]:
            """Bytes that an earlier try has read are no headway, or a bucket that refuses them would seem busy."""
            read = 0
            try:
                for block in blocks:
                    yield block
                    read += len(block)
                    if read > self._furthest.get(key, 0):
                        self._furthest[key] = read
                        self.on_bytes(len(block))
            except OSError as error:  # obstore would wrap it
                failures.append(error)
                raise

        if size <= _PART_BYTES:
            self.write(key, b"".join(blocks))
            self.on_bytes(size)
            return
        part = max(_PART_BYTES, -(-size // _MOST_PARTS))
        try:
            with self._asking("written", key):
                self._objects.put(
                    key,
                    counted(),
                    chunk_size=part,
                    max_concurrency=max(1, min(self._at_once, _BYTES_IN_FLIGHT // part)),
                )
        except StoreError as error:
            raise next(iter(failures), error) from None

    def fetch(self, prefix: str, entries: list[Entry], root: Path) -> None:
        """Goes on where an earlier try ended. Raises MismatchError for an object that is missing or damaged."""
        offsets = receiving.resume_offsets(root, [entry for entry in entries if not entry.sha256.startswith(ETAG)])

        def fetch_one(entry: Entry) -> None:
            if entry.path in offsets:
                receiving.receive(root, entry, offsets[entry.path], self.blocks(prefix, entry, offsets[entry.path]))
            elif entry.sha256.startswith(ETAG) and not (path := files.below(root, entry.path)).exists():
                _write_whole(path, self.blocks(prefix, entry))

        _small_ones_together(fetch_one, entries)

    def blocks(self, prefix: str, entry: Entry, offset: int = 0) -> Iterator[bytes]:
        """Yield a file's bytes in order, with the next ones on their way."""
        return self._blocks(self._find(prefix, entry), entry, offset)

    def _find(self, prefix: str, entry: Entry) -> str:
        """Return the key under which a file is stored, or is to be."""
        key, unescaped = file_key(prefix, entry.path), _name(prefix, entry.path)
        if key == unescaped or entry.sha256.startswith(ETAG):  # somebody else's object is named by its very key
            return unescaped
        # The first release did not escape percent signs. That key can also be another file's, so the bytes decide.
        return unescaped if self.describe(unescaped) and self._has_bytes_of(unescaped, entry) else key

    def _has_bytes_of(self, key: str, entry: Entry) -> bool:
        digest = hashlib.sha256()
        with contextlib.suppress(MismatchError):
            for block in self._blocks(key, entry):
                digest.update(block)
        return digest.hexdigest() == entry.sha256

    def _blocks(self, key: str, entry: Entry, offset: int = 0) -> Iterator[bytes]:
        same = {"if_match": entry.sha256.removeprefix(ETAG)} if entry.sha256.startswith(ETAG) else {}

        def get(start: int) -> bytes:
            end = min(start + _BLOCK_BYTES, entry.size)
            with self._asking("read", key), contextlib.suppress(FileNotFoundError, exceptions.PreconditionError):
                answer = self._objects.get(key, options={"range": (start, end), **same})
                if answer.meta["size"] == entry.size:
                    return bytes(answer.bytes())
            raise MismatchError(f"{self.where(key)} is missing, or has been changed")

        with ThreadPoolExecutor(self._at_once) as threads:
            ahead: collections.deque[Future[bytes]] = collections.deque()
            for start in range(offset, entry.size, _BLOCK_BYTES):
                ahead.append(threads.submit(_persistently, get, start))
                if len(ahead) == self._at_once:
                    yield self._counted(ahead.popleft().result())
            while ahead:
                yield self._counted(ahead.popleft().result())

    def _counted(self, block: bytes) -> bytes:
        self.on_bytes(len(block))
        return block

    def _list(self, prefix: str) -> list[dict[str, Any]]:
        with self._asking("listed", prefix):
            return list(self._objects.list(_name(prefix) or None).collect())

    @contextlib.contextmanager
    def _asking(self, done: str, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # obstore raises built-in errors beside its own
            # No more than this of a server's answer, which can quote the request's token.
            code = re.search(r"<Code>(\w+)</Code>", str(error))
            said = code[1] if code else str(error).partition("\n")[0].partition("<")[0][:300]
            raise StoreError(f"{self.where(key)} cannot be {done}: {said}") from None


def file_key(prefix: str, path: str) -> str:
    """Return the key for a file. No two paths have the same one, and an ordinary path is its own key."""
    return _name(prefix, _LOOKS_ESCAPED.sub("%25", path))


def _name(*parts: str) -> str:
    key = "/".join(filter(None, parts))
    return _NOT_IN_A_KEY.sub(lambda found: urllib.parse.quote(found[0], errors="surrogatepass"), key)


def _entry_of(found: dict[str, Any], prefix: str) -> Entry:
    return Entry(found["path"].removeprefix(prefix).lstrip("/"), found["size"], f"{ETAG}{found['e_tag']}")


def _verified(path: Path, entry: Entry) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for block in files.read_range(path, 0, entry.size):
        digest.update(block)
        yield block
    if digest.hexdigest() != entry.sha256:
        raise MismatchError(f"{path} changed after it was listed")


def _write_whole(path: Path, blocks: Iterator[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = files.temporary_beside(path)
    try:
        with draft.open("wb") as file:
            file.writelines(blocks)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _persistently(get: Callable[[int], bytes], start: int) -> bytes:
    """Over a terabyte, some answer breaks off halfway."""
    for pause in (0.5, 3):
        with contextlib.suppress(StoreError):
            return get(start)
        time.sleep(pause)
    return get(start)


def _small_ones_together(move: Callable[[Entry], None], entries: list[Entry]) -> None:
    """A large file's own parts fill the allowance of memory."""
    _each(move, [entry for entry in entries if entry.size <= _BLOCK_BYTES])
    for entry in entries:
        if entry.size > _BLOCK_BYTES:
            move(entry)


def _each(work: Callable[[T], None], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(work, items))
