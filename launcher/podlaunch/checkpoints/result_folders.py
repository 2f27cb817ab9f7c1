"""Lays the store's parts out in `runs/NAME/` as ordinary folders, by hard links where it can."""

from pathlib import Path

from podlaunch_payload.agent.layout import CHECKPOINT_NAME
from podlaunch_payload.agent.modelcheck import check_index
from podlaunch_payload.helper import files
from podlaunch_payload.helper.files import Entry
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.store.commits import Manifest

UNCHECKED_MODEL = "unchecked-model"


def publish_checkpoints(store: FolderStore, results: Path) -> None:
    """Make `checkpoints/` hold exactly the committed checkpoints. Folders with other names are left alone."""
    committed = {f"checkpoint-{commit.id.step}": commit for commit in commits.committed(store)}
    for name, commit in committed.items():
        if not (results / "checkpoints" / name).exists():
            _publish(_union(store, commit.id.prefix, commit.manifests, ""), results / "checkpoints" / name)
    for folder in (results / "checkpoints").glob("*"):
        is_ours = CHECKPOINT_NAME.fullmatch(folder.name) or folder.name.endswith(files.PARTIAL_SUFFIX)
        if is_ours and folder.name not in committed:
            files.remove(folder)


def unpublish_checkpoint(results: Path, step: int) -> None:
    files.remove(results / "checkpoints" / f"checkpoint-{step}")


def publish_results(store: FolderStore, results: Path, attempt: int, workers: int, succeeded: bool) -> None:
    """Add an attempt's output to `output/`, and publish its model.

    The model becomes `model/` only if the attempt succeeded and the model passes its check.
    """

    def union(prefix: str, below: str) -> dict[str, Path | None]:
        return _union(store, prefix, commits.read_manifests(store, prefix, workers), below)

    _overlay(union(commits.results_prefix(attempt), "output/"), results / "output")
    for step in commits.loose_steps(store, attempt):
        _overlay(union(commits.loose_prefix(attempt, step), ""), results / "output" / f"checkpoint-{step}")
    if model := union(commits.results_prefix(attempt), "model/"):
        _publish(model, results / UNCHECKED_MODEL)
        if succeeded:
            check_index(results / UNCHECKED_MODEL)  # hosts check their own shards, but only here are all together
            files.remove(results / "model")
            (results / UNCHECKED_MODEL).rename(results / "model")


def _overlay(tree: dict[str, Path | None], root: Path) -> None:
    """Link `tree` into `root`, replacing any file or folder that an earlier attempt left under the same name."""
    for path, source in tree.items():
        for folder in reversed([*([Path(path)] if source is None else []), *Path(path).parents]):
            if not (root / folder).is_dir():
                files.remove(root / folder)
                (root / folder).mkdir(parents=True)
        if source is not None:
            files.remove(root / path)
            files.link_or_copy(source, root / path)


def _union(store: FolderStore, prefix: str, manifests: list[Manifest], below: str) -> dict[str, Path | None]:
    """Return the source of each path in the hosts' parts, with None for a folder.

    A file that differs from an earlier worker's goes under `worker-K/`.
    """
    first: dict[str, Entry] = {}
    folders: set[str] = set()
    union: dict[str, Path | None] = {}
    for manifest in manifests:
        part = store.path(commits.part_key(prefix, manifest.worker))
        for entry in manifest.files:
            if not entry.path.startswith(below):
                continue
            path = entry.path.removeprefix(below).rstrip("/")
            parents = {str(parent) for parent in Path(path).parents} | ({path} if entry.is_folder else set())
            if path in first and first[path].sha256 == entry.sha256:
                continue
            while parents & first.keys() or (not entry.is_folder and (path in first or path in folders)):
                path = f"worker-{manifest.worker}/{path}"
                parents = {str(parent) for parent in Path(path).parents} - {f"worker-{manifest.worker}"}
            folders |= parents
            if not entry.is_folder:
                first[path] = entry
            union[path] = None if entry.is_folder else files.below(part, entry.path)
    return union


def _publish(tree: dict[str, Path | None], target: Path) -> None:
    """Replace `target` with `tree`, which is built beside it so that it never appears half made."""
    draft = files.temporary_beside(target)
    draft.mkdir(parents=True)
    try:
        _overlay(tree, draft)
        files.remove(target)
        draft.rename(target)
    finally:
        files.remove(draft)
