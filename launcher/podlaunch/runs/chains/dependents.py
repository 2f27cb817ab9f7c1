"""Finds the runs that need files which are about to be deleted, and says what each would lose."""

import contextlib
from collections.abc import Callable, Iterator

from podlaunch.deploy.links import Layer
from podlaunch.errors import InputError, LaunchError
from podlaunch.runs import record
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.table import storage_of
from podlaunch_payload.locations import is_url
from podlaunch_payload.train.recipe import MODEL_INPUT


def of_run(run: RunRecord, asks_store: bool = True) -> list[str]:
    """Return a warning for each run that needs this run's files.

    With `asks_store`, that includes other machines' runs that are stored beside it.
    """
    others = {name: (definition, is_shared) for name, definition, is_shared, _ in _known_runs() if name != run.name}
    if asks_store:
        with contextlib.suppress(InputError, OSError):  # another run's record must not keep this one from being removed
            neighbours = storage_of(run).definitions_beside()
            others = {name: (definition, True) for name, definition in neighbours.items()} | others
    found = (
        _warning(name, definition, is_shared, lambda layer: layer.run_id == run.header.run_id)
        for name, (definition, is_shared) in others.items()
    )
    return list(filter(None, found))


def of_bucket(url: str) -> list[str]:
    """Return a warning for each of this machine's runs that is stored elsewhere, and needs files in this bucket."""

    def is_inside(location: str) -> bool:
        return location.startswith(f"{url.rstrip('/')}/")

    found = (
        _warning(name, definition, is_shared, lambda layer: is_inside(f"{layer.parts[0].root}/"))
        for name, definition, is_shared, bucket in _known_runs()
        if not is_inside(bucket)
    )
    return list(filter(None, found))


def _known_runs() -> Iterator[tuple[str, Definition, bool, str]]:
    """Yield each run that has links: its name, its definition, whether its store is shared, and its bucket."""
    for run in record.all_runs():
        if run.header.origins and not run.header.is_rehearsal:
            with contextlib.suppress(InputError, LaunchError, OSError):  # reported when that run is named
                yield run.name, Definition.load(run.folder), storage_of(run).is_shared, run.header.bucket


def _warning(name: str, definition: Definition, is_shared: bool, is_deleted: Callable[[Layer], bool]) -> str | None:
    def lost_of(layers: list[Layer]) -> list[Layer]:
        # A run in a bucket has its own copy of whatever it took from this machine.
        return [layer for layer in layers if is_deleted(layer) and (is_url(layer.parts[0].root) or not is_shared)]

    lost = [layer for link in definition.links.values() for layer in lost_of(link.layers)]
    if not lost:
        return None
    source = f"the model of run {lost[0].run}" if lost[0].run else lost[0].parts[0].root
    warning = f"run {name} starts from {source}, and cannot be resumed without it"
    link, recipe = definition.links.get(MODEL_INPUT), definition.job.train
    if link and recipe and recipe.is_adapter and lost_of((link.base if link.is_continued else link).layers):
        warning += f". Nor can its adapter be used, so first run `launch export {name} --merge --to FOLDER`"
    return warning
