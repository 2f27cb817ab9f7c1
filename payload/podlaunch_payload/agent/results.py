"""Gathers what the job leaves on this host into `model/` and `output/`, by hard links."""

import fnmatch
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from podlaunch_payload import records
from podlaunch_payload.agent import changes, final_model
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.modelcheck import WEIGHT_FILES, ModelError, check_index, check_model
from podlaunch_payload.agent.protocol import SavedModel
from podlaunch_payload.helper import files

# What belongs to a model that was saved into a folder with other things in it.
MODEL_FILES = (
    "*.safetensors",
    "*.safetensors.index.json",
    "pytorch_model*.bin*",
    "adapter_*",
    "training_args.bin",
    *final_model.SETTINGS_AND_TOKENIZER,
)
# The folder for a file whose path in `output/` is taken by another file.
_CLASHES = "job-folder"
_MAX_LISTED = 5


def gather(
    folder: AttemptFolder,
    outputs: list[str],
    left_out: set[Path],
    named_saves: Sequence[set[Path]] = (),
    not_kept: set[Path] | None = None,
) -> list[str]:
    """Link the job's results into `folder.results`, and return warnings about those that are not there.

    The last saved model is the run's model; earlier ones join the output. So does what the job wrote into its own
    folder, up to a limit. The rest of that is linked into `folder.left_behind`, for `launch collect`.

    `named_saves` has the files of each checkpoint that keeps its own name, newest first. They are committed by
    themselves, so they only take the room that is left, and an attempt that did not succeed is not held up for them.
    After a success, `not_kept` has those of their files that the store does not keep. These are left behind too.
    """
    unwanted = {match for pattern in outputs if pattern.startswith("!") for match in _matches(folder, pattern[1:])}
    left_out = left_out | unwanted
    saved = set().union(*named_saves)
    wanted = [pattern for pattern in outputs if not pattern.startswith("!")]
    tree = _declared_results(folder, wanted, left_out | saved if not_kept is None else left_out)
    taken = set(tree.sources.values()) | saved
    written = {
        path: size
        for path, size in changes.written_by_job(folder).items()
        if (source := changes.source_of(folder, path)) not in taken and left_out.isdisjoint([source, *source.parents])
    }
    chosen = changes.within_limit(written)
    for path in sorted(chosen):
        tree.add_output(path, changes.source_of(folder, path))
    _add_named_saves(tree, folder, named_saves, left_out, [written[path] for path in chosen])

    files.remove(folder.left_behind)
    files.remove(folder.results)
    folder.results.mkdir()
    warnings = _link(tree.sources, folder.results)
    in_model = _add_final_model(folder, warnings)
    for source in (not_kept or set()) - set(tree.sources.values()):
        if source.is_relative_to(folder.code) and left_out.isdisjoint([source, *source.parents]):
            written[source.relative_to(folder.code).as_posix()] = source.stat().st_size
    over_limit = {
        path: size
        for path, size in written.items()
        if path not in chosen and changes.source_of(folder, path).resolve() not in in_model
    }
    warnings += _link({path: changes.source_of(folder, path) for path in over_limit}, folder.left_behind)
    return [*warnings, _over_limit_warning(over_limit)] if over_limit else warnings


def unmatched(folder: AttemptFolder, outputs: list[str]) -> list[str]:
    """Return the patterns to collect that match nothing on this host."""
    return [pattern for pattern in outputs if not pattern.startswith("!") and not _matches(folder, pattern)]


class _Tree:
    """The source of each path in the results. No file takes the place of another."""

    def __init__(self, sources: dict[str, Path]) -> None:
        self.sources = sources
        self._in_model = set(sources.values())
        self._folders: set[str] = set()

    def add_output(self, path: str, source: Path) -> None:
        if source in self._in_model:
            return
        places = itertools.chain(["", f"{_CLASHES}/"], (f"{_CLASHES}-{number}/" for number in itertools.count(2)))
        place = next(candidate for prefix in places if self._is_free(candidate := f"output/{prefix}{path}", source))
        self.sources.setdefault(place, source)
        self._folders.update(_folders_of(place))

    def _is_free(self, place: str, source: Path) -> bool:
        is_below_a_file = any(parent in self.sources for parent in _folders_of(place))
        is_taken = not place.endswith("/") and (place in self._folders or self.sources.get(place, source) != source)
        return not is_below_a_file and not is_taken


def _folders_of(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/")[:-1], lambda parent, name: f"{parent}/{name}")


def _declared_results(folder: AttemptFolder, outputs: list[str], left_out: set[Path]) -> _Tree:
    """Return what is collected whatever its size: saved models, the output folder and the job's `outputs`."""
    *earlier, last = _saved_models(folder) or [SavedModel(str(folder.output / "model"), 0, False, {})]
    tree = _Tree({f"model/{path}": Path(last.folder) / path for path in _model_paths(last)})
    for path in _walk(folder.output, left_out):
        tree.add_output(path, folder.output / path)
    for saved in earlier:
        if not (root := Path(saved.folder)).is_relative_to(folder.output):
            # Two stages may both save into a `final/` of their own.
            is_name_shared = sum(Path(other.folder).name == root.name for other in earlier) > 1
            name = f"{root.parent.name}/{root.name}" if is_name_shared else root.name
            for path in _model_paths(saved):
                tree.add_output(f"{name}/{path}", root / path)
    for match in (match for pattern in outputs for match in _matches(folder, pattern)):
        name = match.relative_to(folder.code).as_posix()
        if match.is_dir():
            for path in _walk(match, left_out):
                tree.add_output(f"{name}/{path}", match / path)
        elif match not in left_out:
            tree.add_output(name, match)
    return tree


def _add_final_model(folder: AttemptFolder, warnings: list[str]) -> set[Path]:
    """Make a loop's final model the run's model, unless the job has named one. Return the files that were taken."""
    model = folder.results / "model"
    if model.exists() or _saved_models(folder) or not (sources := final_model.sources(folder)):
        return set()
    warnings += _link(sources, model)
    try:
        _check_parts(model)
        check_index(model)
    except ModelError as error:
        files.remove(model)
        warnings.append(f"the model that the script saved last is unsound, so the run has no model/: {error}")
        return set()
    return {source.resolve() for source in sources.values()}


def _add_named_saves(
    tree: _Tree, folder: AttemptFolder, saves: Sequence[set[Path]], left_out: set[Path], used: list[int]
) -> None:
    """Add each save that fits whole into the limit. `used` has the sizes of the files that count against it so far."""
    for save in saves:
        taken = set(tree.sources.values())
        paths = {
            source: source.relative_to(root).as_posix()
            for source in sorted(save - taken)
            for root in (folder.code, folder.output)
            if source.is_relative_to(root) and left_out.isdisjoint([source, *source.parents])
        }
        sizes = [*used, *(source.stat().st_size for source in paths)]
        if sum(sizes) <= changes.MAX_BYTES and len(sizes) <= changes.MAX_FILES:
            used = sizes
            for source, path in paths.items():
                tree.add_output(path, source)


def _matches(folder: AttemptFolder, pattern: str) -> list[Path]:
    return sorted(folder.code.glob(pattern.rstrip("/")))


def _link(sources: dict[str, Path], root: Path) -> list[str]:
    """Link each source to its path below `root`, and return a warning for each source that cannot be read."""
    warnings = []
    for path, source in sources.items():
        if os.access(source, os.R_OK):
            files.link_or_copy(source, root / path)
        else:
            warnings.append(f"{source} cannot be read, and is not collected")
    return warnings


def _over_limit_warning(sizes: dict[str, int]) -> str:
    groups = sorted(changes.by_top_folder(sizes).items(), key=lambda group: -sum(group[1].values()))
    named = [
        f"{next(iter(group)) if len(group) == 1 else f'{len(group):,} files in {top}'} "
        f"({sum(group.values()) / 1e6:,.1f} MB)"
        for top, group in groups[:_MAX_LISTED]
    ]
    if len(groups) > _MAX_LISTED:
        named.append(f"{len(groups) - _MAX_LISTED:,} more")
    return (
        f"the job wrote more into its own folder than the {changes.MAX_BYTES / 1e9:g} GB and {changes.MAX_FILES:,} "
        f"files that are collected by default. Left on this host: {', '.join(named)}. `launch collect` fetches that, "
        "until the host ends. Next time, list it under `outputs`, or exclude it there as '!PATH'."
    )


def check(folder: AttemptFolder) -> None:
    """Raise ModelError if the gathered model fails its check. A job need not save a model."""
    saved, model = _saved_models(folder), folder.results / "model"
    if saved:
        check_model(model, saved[-1].tensors)
        check_index(model)
    _check_parts(model, but=model if saved else None)


def _check_parts(model: Path, but: Path | None = None) -> None:
    """Check each folder with weights. A script may save parts in folders of their own, or a shard on each host."""
    for part in {path.parent for pattern in WEIGHT_FILES for path in model.rglob(pattern)}:
        if part != but:
            check_model(part, {})


def _saved_models(folder: AttemptFolder) -> list[SavedModel]:
    saves = [records.load(SavedModel, path) for path in folder.saved_models.glob("*.json")]
    return sorted(saves, key=lambda saved: saved.time)


def _model_paths(saved: SavedModel) -> Iterator[str]:
    def is_other_file(path: str) -> bool:
        return "/" in path or not any(fnmatch.fnmatch(path, pattern) for pattern in MODEL_FILES)

    root = Path(saved.folder)
    if not root.is_dir():
        return iter(())
    return files.walk(root, skip=lambda path: saved.shares_folder and is_other_file(path))


def _walk(root: Path, left_out: set[Path]) -> Iterator[str]:
    return files.walk(root, lambda path: root / path in left_out) if root.is_dir() else iter(())
