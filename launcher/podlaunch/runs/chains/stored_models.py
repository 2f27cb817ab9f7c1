"""Finds the files of a run's model, and of its adapter's base, and checks that they are still what they were."""

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from podlaunch.deploy import bundles, links
from podlaunch.deploy.bundles import Bundle
from podlaunch.deploy.hashing import hash_of
from podlaunch.deploy.links import HubModel, Layer, Link
from podlaunch.errors import InputError, RefusedError
from podlaunch.runs import controller_process, models, record, relocation
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.table import storage_of
from podlaunch_payload import records
from podlaunch_payload.helper import files
from podlaunch_payload.helper.files import Entry
from podlaunch_payload.locations import RUN_PREFIX, is_url
from podlaunch_payload.store import commits
from podlaunch_payload.store.commits import Manifest
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG
from podlaunch_payload.train.recipe import MODEL_INPUT, Lora

CANNOT_GO_ON = "Restore those files, or start a new run."
_MODEL = "model"
_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
# In a path on a host, the folder of an input, and what follows it.
_ON_A_HOST = re.compile(r"/podlaunch/inputs/([^/]+)/?(.*)")


def link_to(run: RunRecord) -> Link:
    """Return the link to a run's model. Raise RefusedError if its store has none. No weights are read."""
    controller_process.follow_move(run)
    layer, definition = _own_layer(run), Definition.load(run.folder)
    base = Link([]) if layer.adapter is None else base_of(run, definition, layer.adapter)
    base = with_staged_copies(run, base, always=True)
    recipe, lora = definition.job.train, None
    if recipe and layer.adapter is not None and not links.holds_whole_weights(layer.adapter):
        lora = (recipe.lora or Lora()).model_dump(mode="json")
    identity = (run.name, run.header.run_id, layer.attempt)
    return Link([*base.layers, layer], base.hub, *identity, came_from=_came_from(run, definition), lora=lora)


def _own_layer(run: RunRecord) -> Layer:
    """Return the model that the run's last attempt has stored."""
    name, progress, storage = run.name, run.progress(), storage_of(run)
    if not progress.is_final:
        raise RefusedError(f"run {name} has not finished yet. Wait for it with `launch attach {name}`.")
    if progress.state != "succeeded":
        raise RefusedError(
            f"run {name} has {progress.state}, so it has no model. Finish it with `launch resume {name}`, or make a "
            f"folder of one of its checkpoints with `launch export {name} --step N --to FOLDER`."
        )
    if not storage.is_shared and not relocation.is_in_place(run) and not run.mirror.root.exists():
        raise RefusedError(f"{relocation.lost_message(run)}.")
    store, prefix = storage.store, commits.results_prefix(progress.attempt.number)
    manifests = commits.read_manifests(store, prefix, run.header.workers)
    if not storage.owns_store() or not manifests or len(manifests) < manifests[0].workers:
        raise RefusedError(
            f"the results of run {name} are not in {store.where()}. If its hosts are still up, `launch collect {name}` "
            "fetches them."
        )
    parts, adapter, seen = [], None, set[str]()
    for manifest in manifests:
        key = f"{commits.part_key(prefix, manifest.worker)}/{_MODEL}"
        # As in `runs/NAME/model`, the first worker's file is the one that counts.
        if entries := [entry for entry in _model_entries(manifest) if entry.path not in seen]:
            seen.update(entry.path for entry in entries)
            parts.append(Bundle(store.where(key), entries))
            if any(entry.path == ADAPTER_CONFIG for entry in entries):
                adapter = _adapter_config(store.read(f"{key}/{ADAPTER_CONFIG}"), store.where(key))
    if not parts:
        raise RefusedError(
            f"run {name} saved no model. A script's model is what it saves with Trainer.save_model or into "
            f"$LAUNCH_OUTPUT_DIR/model. To use its other files, name their path in {run.results / 'output'}."
        )
    return Layer(parts, adapter, run.header.profile, name, run.header.run_id, progress.attempt.number)


def _model_entries(manifest: Manifest) -> list[Entry]:
    inside = (entry for entry in manifest.files if entry.path.startswith(f"{_MODEL}/") and not entry.is_folder)
    return [dataclasses.replace(entry, path=entry.path.removeprefix(f"{_MODEL}/")) for entry in inside]


def _adapter_config(raw: bytes | None, place: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(config := json.loads(raw or b""), dict):
            return config
    raise RefusedError(f"{place}/{ADAPTER_CONFIG} is missing or damaged. Restore it, or train that run again.")


def base_of(run: RunRecord, definition: Definition, adapter: dict[str, Any]) -> Link:
    """Return the model that a run trained its adapter on, or an empty link if that is not known."""
    if not definition.job.train:
        return _base_of_script(run, definition, adapter)
    if link := definition.links.get(MODEL_INPUT):
        return relocated(link.base if link.is_continued else Link(link.layers, link.hub))
    if bundle := definition.inputs.get(MODEL_INPUT):
        return Link([Layer([bundle], profile=run.header.profile)])
    fetched = models.fetched(run)
    return Link([], HubModel(fetched.model, fetched.revision, fetched.bytes) if fetched else None)


def _base_of_script(run: RunRecord, definition: Definition, adapter: dict[str, Any]) -> Link:
    """Return the base that a script's adapter names: an input, a folder of its code or this machine, or a Hub model."""
    name = str(adapter.get("base_model_name_or_path") or "")
    if on_host := _ON_A_HOST.search(name):
        models_given = [link.base if link.adapters else Link(link.layers) for link in definition.links.values()]
        models_given += [Link([Layer([bundle], profile=run.header.profile)]) for bundle in definition.inputs.values()]
        named = (link for link in models_given if link.layers and (link.merged_folder, "") == on_host.groups())
        return relocated(next(named, Link([])))
    if name and (folder := Path(definition.code.root, name)).joinpath("config.json").is_file():
        parts = [bundles.of_input(folder)]
        return Link([Layer(parts) if os.path.isabs(name) else Layer(parts, run=run.name, run_id=run.header.run_id)])
    return Link([], HubModel(name, str(adapter.get("revision") or "")) if _HUB_NAME.fullmatch(name) else None)


def _came_from(run: RunRecord, definition: Definition) -> list[str]:
    if link := definition.links.get(MODEL_INPUT):
        return [f"{RUN_PREFIX}{link.run}", *link.came_from]
    recipe, fetched = definition.job.train, models.fetched(run)
    if recipe is None or recipe.method == "scratch":
        return []
    return [f"{fetched.model}@{fetched.revision}" if fetched else recipe.model]


def relocated(link: Link) -> Link:
    """Return the link with the present paths of its folder stores. The earlier runs' project folders may have moved."""

    def relocate(layer: Layer) -> Layer:
        if not layer.attempt or is_url(layer.parts[0].root) or not (run := _run_of(layer)):
            return layer
        relocation.follow(run)
        results = run.mirror.path(commits.results_prefix(layer.attempt))
        roots = (results.joinpath(*Path(part.root).parts[-2:]) for part in layer.parts)
        parts = [dataclasses.replace(part, root=str(root)) for part, root in zip(layer.parts, roots, strict=True)]
        return dataclasses.replace(layer, parts=parts)

    return link.with_layers(relocate)


def _run_of(layer: Layer) -> RunRecord | None:
    with contextlib.suppress(InputError):
        run = record.find_run(layer.run)
        return run if run.header.run_id == layer.run_id else None
    return None


def with_staged_copies(run: RunRecord, link: Link, always: bool = False) -> Link:
    """Return the link with the copies in the run's bucket in place of files that this machine no longer has.

    With `always`, those copies are used even if this machine has the files, so that hosts need not get them from here.
    """
    storage = storage_of(run)

    def replace(layer: Layer) -> Layer:
        if not storage.is_shared or is_url(layer.parts[0].root) or not (always or _first_lost(layer)):
            return layer
        parts = [dataclasses.replace(part, root=storage.input_location(part)) for part in layer.parts]
        staged = Layer(parts, layer.adapter, run.header.profile, run.name, run.header.run_id)
        return layer if _first_lost(staged) else staged

    return link.with_layers(replace)


def require(link: Link, key: str, advice: str) -> None:
    """Raise RefusedError unless all of the link's files are where it says, and are what they were."""
    for layer in link.layers:
        if lost := _first_lost(layer):
            raise RefusedError(lost_message(key, layer, f"{lost} is missing or has changed", advice))


def lost_message(key: str, layer: Layer, evidence: str, advice: str) -> str:
    """Return the error for a layer that cannot be had."""
    what = f"the model of run {layer.run}" if layer.attempt else "the base model of an earlier run"
    cause = ""
    if layer.run and is_url(layer.parts[0].root):  # that run may be another machine's, so its fate is not known here
        cause = f"Run {layer.run} or its bucket may have been removed. "
    elif layer.run and not _run_of(layer):
        cause = f"Run {layer.run} has been removed. "
    return f"{key} needs {what}, and {evidence}. {cause}{advice}"


def _first_lost(layer: Layer) -> str | None:
    """Return the path or URL of a file of the layer that is missing or has changed. Of a bucket, no file is read."""
    for part in layer.parts:
        if is_url(part.root):
            lost = _lost_from_bucket(part, layer)
        else:
            lost = [entry for entry in part.entries if not files.status_if_held(_path(part, entry), entry, hash_of)]
        if lost:
            return _path(part, lost[0])
    return None


def _path(part: Bundle, entry: Entry) -> str:
    return f"{part.root}/{entry.path}"


def _lost_from_bucket(part: Bundle, layer: Layer) -> list[Entry]:
    from podlaunch.providers import buckets, registry

    registry.cloud_at(part.root).own_keys(layer.profile)  # so that a missing login is not taken for a missing bucket
    try:
        if missing := buckets.open_store(part.root, layer.profile).missing_files("", part.entries):
            return missing
    except InputError:  # S3 has no such bucket, which shows when its region is looked up
        return part.entries
    except OSError as error:
        if "NoSuchBucket" in str(error):
            return part.entries
        raise
    if not layer.attempt:
        return []
    # Another run of the same name has the same keys, and often the same sizes. Its manifest has other hashes.
    results, _, worker = part.root.removesuffix(f"/{_MODEL}").rpartition("/")
    raw = buckets.open_store(results, layer.profile).read(f"{worker}.json")
    stored = _model_entries(records.decode(Manifest, raw, f"{results}/{worker}.json")) if raw else []
    return [entry for entry in part.entries if entry not in stored]
