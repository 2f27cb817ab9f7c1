"""Resolves a job's `run:NAME` locations before anything bills, and decides what happens to their adapters."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from podlaunch import engines
from podlaunch.deploy import bundles, links
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.deploy.links import HubModel, Layer, Link
from podlaunch.errors import InputError, RefusedError, UnreachableError, nearest
from podlaunch.progress import Report, ignore
from podlaunch.runs import models, record
from podlaunch.runs.chains import stored_models
from podlaunch.runs.chains.stored_models import CANNOT_GO_ON
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import Origin, RunRecord
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import JobFile
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train.recipe import MODEL_INPUT, Lora, NamedModel, Recipe
from podlaunch_payload.yamlfile import Document, KeyPath

Links = dict[str, Link]  # by the name of the input: `train.model`, or a key of `inputs`

# What an adapter can have that only peft knows how to merge.
_NOT_PLAIN_LORA = (
    *("use_dora", "use_rslora", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern"),
    *("lora_bias", "layer_replication", "target_parameters"),
)


def runs_named(job: Job) -> dict[str, str]:
    """Return the job's `run:NAME` locations, by the name of their input."""
    places = job.inputs | (job.train.locations() if job.train else {})
    return {key: location for key, location in places.items() if is_run(location)}


def pin(job_file: JobFile, own_name: str | None = None, kept: Mapping[str, Link] = {}) -> tuple[JobFile, Links]:
    """Return the job with each `run:NAME` as `run:NAME@PIN`, and the links that those stand for.

    The config and tokenizer of a recipe's models are copied to this machine. `kept` has links of a run's earlier
    attempts, by location, which are used as they are.
    """
    job, document, found = job_file.job, job_file.document, {}
    if job.train and job.train.method == "scratch" and is_run(job.train.model):
        problem = f"`scratch` starts from random weights, and would discard those of {job.train.model}. Use `full`."
        raise document.error(("train", "method"), problem)
    for key, location in runs_named(job).items():
        is_trained_with = key not in job.inputs
        with _blaming(key, job, document):
            link = kept.get(location) or _resolve(location, own_name, is_trained_with)
            advice = CANNOT_GO_ON if location in kept else "Put it back, or name another model."
            stored_models.require(link, "the job", advice)
            if is_trained_with:
                _check_loadable(link, small_files(link))
        found[key] = link
    if not found:
        return job_file, {}
    locations = {key: link.location for key, link in found.items()}
    recipe = job.train.with_locations(locations) if job.train else None
    if recipe and MODEL_INPUT in found:
        recipe = _with_earlier_lora(recipe, found[MODEL_INPUT], document)
    inputs = {key: locations.get(key, location) for key, location in job.inputs.items()}
    return dataclasses.replace(job_file, job=job.model_copy(update={"inputs": inputs, "train": recipe})), found


def _keys_of(key: str, job: Job) -> KeyPath:
    return ("inputs", key) if key in job.inputs else tuple(key.split("."))


@contextlib.contextmanager
def _blaming(key: str, job: Job, document: Document) -> Iterator[None]:
    """Add the place in the job file to an InputError."""
    try:
        yield
    except InputError as error:
        raise document.error(_keys_of(key, job), str(error)) from None


def _resolve(location: str, own_name: str | None, is_trained_with: bool) -> Link:
    name, wanted_pin = links.split(location)
    if name == own_name:
        raise InputError(f"run {name} cannot start from its own model. Name an earlier run, or choose another --name.")
    if is_url(name):
        raise InputError("`run:` takes a name. Take the run over with `launch collect URL` first, and then name it.")
    if name not in (known := record.run_names()):
        advice = nearest(name, known) or "For a run of another machine, run `launch collect URL` first."
        raise InputError(f"there is no run '{name}' on this machine. {advice}")
    link = stored_models.link_to(record.find_run(name))
    if is_trained_with and link.hub and not link.hub.revision:
        link = dataclasses.replace(link, hub=HubModel(link.hub.name, _download(link.hub, with_weights=False).name))
    link = link.pinned()
    if wanted_pin not in ("", link.pin):
        raise InputError(
            f"the model of run {name} is not the one that @{wanted_pin} stands for. To use it as it is now, write "
            f"run:{name}."
        )
    return link


def _download(hub: HubModel, with_weights: bool) -> Path:
    """Download a model with this machine's login, and return its folder, whose name is the commit."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from podlaunch_payload.train.tasks import fetch

    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            contextlib.nullcontext() if with_weights else disable_progress_bars(),
        ):
            return fetch.download(hub.name, hub.revision or None, with_weights=with_weights)
    except InputError as error:
        raise InputError(f"its adapter needs {hub.name}. {str(error).partition(': ')[2]}") from None
    except Exception as error:  # the Hub's client has no one error for being out of reach
        reason = str(error).strip().partition("\n")[0]
        raise UnreachableError(f"{hub.name}, the base of an earlier run, cannot be had: {reason}") from error


def small_files(link: Link) -> Path:
    """Return a folder with the config and the tokenizer that the link's model has once its adapters are merged."""
    from podlaunch_payload.train.tasks import fetch

    if not (folder := links.small_files_folder(link.location)).exists():
        layers = [links.copy_here(layer, ignore, fetch.COMPANIONS) for layer in link.layers]
        if link.hub:
            layers.insert(0, _download(link.hub, with_weights=False))
        links.save_small_files(link, layers[0], layers[1:])
    return folder


def _check_loadable(link: Link, small: Path) -> None:
    """Refuse a model that transformers cannot load."""
    from podlaunch_payload.train.tasks import fetch

    if not link.hub and (adapter := link.layers[0].adapter) is not None:
        raise RefusedError(
            f"the adapter of run {link.run} names {adapter.get('base_model_name_or_path')!r:.200} as its base, which "
            "is neither a model on the Hub nor a folder that this machine has. Merge the two yourself, and name the "
            "result."
        )
    names = [] if link.hub else [entry.path for entry in link.layers[0].files.entries]
    has_weights = link.hub or any(not name.endswith(fetch.COMPANIONS) for name in fetch.needed(names))
    if not has_weights or not (small / "config.json").exists():
        raise RefusedError(
            f"the model of run {link.run} has no {'config.json' if has_weights else 'weights that transformers loads'}"
            ". Name a run that saved its model with save_pretrained, or give it to a script under `inputs`."
        )


def _with_earlier_lora(recipe: Recipe, link: Link, document: Document) -> Recipe:
    """Give a LoRA job that sets at most `dropout` the earlier run's settings, unless its objective refuses them."""
    written = recipe.lora.model_dump(exclude_unset=True) if recipe.lora else {}
    if recipe.is_adapter and link.lora is not None and written.keys() <= {"dropout"}:
        # Only what the job itself gives counts as set, so that no warning is about an inherited value.
        lora = Lora.model_construct(set(written), **dict(Lora.model_validate(link.lora | written)))
        inherited = recipe.model_copy(update={"lora": lora})
        with contextlib.suppress(InputError):
            return recipe.objective_entry.validate(inherited, document)
    return recipe


def for_job(job: Job, environment: EnvironmentRequest, found: Links, document: Document) -> Links:
    """Decide which adapter is continued, and refuse those that the hosts could not merge. `job` has its engine."""
    decided = {}
    for key, link in found.items():
        with _blaming(key, job, document):
            if merged := merged_adapters(job, key, link):
                _check_mergeable(link, merged, job, environment, is_trained_with=key not in job.inputs)
        decided[key] = dataclasses.replace(link, is_continued=_continues(job, key, link))
    return decided


def merged_adapters(job: Job, key: str, link: Link) -> list[Layer]:
    """Return the adapters of a link that each host merges. A script gets the last adapter as it is."""
    return link.adapters[:-1] if key in job.inputs or _continues(job, key, link) else link.adapters


def lora_warnings(job: Job, found: Links) -> list[str]:
    """Warn if an adapter is merged only because of `lora` settings that the job leaves at their defaults."""
    link, lora = found.get(MODEL_INPUT), job.train and job.train.lora
    if not link or not lora or not (other := _other_settings(job, link)) or other.keys() & lora.model_fields_set:
        return []
    earlier = ", ".join(f"{name}: {json.dumps(value)}" for name, value in other.items())
    return [
        f"train.lora leaves out settings of run {link.run} ({earlier}), so that run's adapter is merged, and a new one "
        "is trained with their defaults. To continue the adapter, add them or remove train.lora"
    ]


def _continues(job: Job, key: str, link: Link) -> bool:
    """Return whether the job trains the link's last adapter further."""
    return key == MODEL_INPUT and _other_settings(job, link) == {}


def _other_settings(job: Job, link: Link) -> dict[str, object] | None:
    """Return the earlier adapter's settings that the job does not share, or None if it could never continue that."""
    recipe = job.train
    # New tokens need an adapter that has their embeddings.
    if not recipe or not recipe.lora or recipe.special_tokens or link.lora is None:
        return None
    if not engines.find(job.engine).trainer.continues_adapters:
        return None
    own = dict(recipe.lora)
    # Dropout is no part of the weights.
    earlier = {name: value for name, value in Lora.model_validate(link.lora) if name != "dropout"}
    return {name: value for name, value in earlier.items() if _unordered(value) != _unordered(own[name])}


def _unordered(value: object) -> object:
    return set(value) if isinstance(value, list) else value


def _check_mergeable(
    link: Link, adapters: list[Layer], job: Job, environment: EnvironmentRequest, is_trained_with: bool
) -> None:
    instead = f"`launch export {link.run} --merge --to FOLDER` makes a whole model that you can name in its place."
    packages = environment.package_names
    if "peft" not in packages:
        configs = [layer.adapter or {} for layer in adapters]
        is_plain = all(each.get("peft_type") == "LORA" and not any(map(each.get, _NOT_PLAIN_LORA)) for each in configs)
        if not (is_plain and job.train and "keras-hub" in packages):
            raise RefusedError(
                f"the hosts have to merge an adapter of run {adapters[0].run or link.run}, and the job's environment "
                f"has no peft for that. {instead}"
            )
    if is_trained_with:
        config = json.loads((links.small_files_folder(link.location) / "config.json").read_bytes())
        if config.get("quantization_config"):
            raise RefusedError(
                f"the adapter of run {link.run} cannot be merged, since its base model is stored quantized. Continue "
                "it with `method: lora` and without `lora` settings."
            )


def as_found_now(run: RunRecord, definition: Definition) -> Links:
    """Return a run's links with the places that their files have now, and copy their small files here if need be."""
    found = {}
    for key, link in definition.links.items():
        found[key] = stored_models.with_staged_copies(run, stored_models.relocated(link))
        if key not in definition.job.inputs and not links.small_files_folder(link.location).exists():
            with contextlib.suppress(InputError, OSError):  # the caller checks the links that the next attempt uses
                small_files(found[key])
    return found


def with_hub_staged(job: Job, found: Links) -> Links:
    """Under `stage: [model]`, download the Hub models that the links need, so that they go to the hosts as files."""

    def staged(link: Link) -> Link:
        if link.hub is None:
            return link
        folder = _download(link.hub, with_weights=True)
        return dataclasses.replace(link, hub=None, layers=[Layer([bundles.of_input(folder)]), *link.layers])

    if "model" not in job.stage:
        return found
    return {key: link if key in job.inputs else staged(link) for key, link in found.items()}


def check_hub_access(job: Job, found: Links, report: Report) -> None:
    """Raise InputError if the Hub will refuse the hosts a base model that they have to download."""
    for key, link in found.items():
        is_downloaded = len(link.adapters) > 1 if key in job.inputs else "model" not in job.stage
        if link.hub and is_downloaded:
            models.check_on_hub(job, NamedModel(key, link.hub.name, link.hub.revision or None, True), report)


def origins_of(job: Job, found: Links) -> list[Origin]:
    """Return what `launch status` and the report say of a run's links."""
    origins = []
    for key, link in found.items():
        is_input = key in job.inputs
        name = f"inputs.{key}" if is_input else key
        origin = Origin(name, link.run, link.run_id, link.attempt, link.pin, None, link.came_from)
        if link.adapters and is_input:
            origin = dataclasses.replace(origin, adapter="unchanged")
        elif link.adapters:
            origin = dataclasses.replace(origin, adapter="continued" if link.is_continued else "merged")
        origins.append(origin)
    return origins


def for_rehearsal(job: Job, found: Links) -> Job:
    """Return the job with small files in place of each input that a rehearsal would have to download or shrink."""
    inputs = dict(job.inputs)
    for key in inputs.keys() & found.keys():
        link = found[key]
        if link.adapters or not os.path.isabs(link.layers[0].parts[0].root):
            inputs[key] = str(small_files(link))
    return job.model_copy(update={"inputs": inputs})
