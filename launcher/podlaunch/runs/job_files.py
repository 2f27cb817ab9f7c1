"""Finds what a job needs on its hosts: code, inputs and DeepSpeed's ops."""

import contextlib
import sys
from pathlib import Path

from podlaunch import engines, paths
from podlaunch.deploy import bundles, code
from podlaunch.deploy.bundles import Bundle
from podlaunch.errors import InputError, UnreachableError
from podlaunch.spec.job import Job, is_local_wheel
from podlaunch.spec.jobfile import JobFile, setup_script
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train import rescaling, strategy
from podlaunch_payload.train.data import globs
from podlaunch_payload.train.dsconfig import reading
from podlaunch_payload.train.recipe import DATA_INPUT, EVAL_INPUT, NamedModel, is_local
from podlaunch_payload.yamlfile import KeyPath

BATCH, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
BATCH_DEFAULTS = {BATCH: 8, ACCUMULATION: 1}


def places_of(job: Job) -> dict[str, str]:
    """Return the paths and URLs that are put on every host, by the name of their input."""
    places = {name: place for name, place in job.inputs.items() if not is_run(place)}
    if job.train:
        places |= {name: place for name, place in job.train.locations().items() if is_local(place) or is_url(place)}
    return places


def select_code(job_file: JobFile) -> list[str]:
    """Return the files of the job's folder that are sent to hosts. A `train` job needs them for `setup` or rewards."""
    job = job_file.job
    needs = programs_of(job)
    if job.train and not job.setup and not needs:
        return []
    local = filter(is_local, [job.checkpoints.store or "", *places_of(job).values(), *job_file.left_out])
    store_and_inputs = [path for place in local for path in globs.files_of(place)]
    wheels = [job_file.folder / line for line in job.requirements if is_local_wheel(line)]  # sent with the environment
    chosen = code.select(job_file.folder, [paths.home(), paths.cache(), Path("runs"), *store_and_inputs, *wheels])
    for keys, needed in (*needs, (("setup",), setup_script(job.setup or ""))):
        if needed and needed not in chosen:
            problem = f"{needed} would not be sent, since it is ignored or an input. Add `!{needed}` to .launchignore."
            raise job_file.document.error(keys, problem)
    return chosen


def programs_of(job: Job) -> list[tuple[KeyPath, str]]:
    """Return the files of the job's folder that its ranks run, each with its keys: the script, or the rewards."""
    rewards = enumerate(job.train.rewards if job.train else ())
    named: list[tuple[KeyPath, str | None]] = [(("train", "rewards", index), reward.file) for index, reward in rewards]
    return [(keys, file) for keys, file in ((("script",), job.script), *named) if file and not is_local(file)]


def ops_needed(job: Job, code_folder: Path) -> list[str]:
    """Return DeepSpeed's ops to build: the job's `ops`, its engine's, and those of files that its arguments name."""
    ops = {*job.ops, *(engines.find(job.engine).ops(job.train) if job.train else ())}
    for name in (argument.rpartition("=")[2] for argument in job.args if argument.endswith(".json")):
        with contextlib.suppress(InputError):
            if "zero_optimization" in (config := reading.read(name, code_folder)):
                ops.update(strategy.ops_for(config))
    return sorted(ops)


def check_batch_divides(job: Job, ranks_before: int, ranks: int) -> None:
    """Refuse a number of ranks on which a `train` job could not keep its global batch."""
    if job.train:
        args = BATCH_DEFAULTS | job.train.args
        rescaling.rescale(args[BATCH], args[ACCUMULATION], ranks_before, ranks)


def bundle_inputs(job: Job, profile: str = "") -> dict[str, Bundle]:
    """Hash the job's inputs. A Hub model that is to be staged is downloaded first."""
    places = places_of(job)
    named = job.train.models() if job.train else []
    for model in named:
        if "model" in job.stage and model.key not in places and not is_run(model.location):
            places[model.key] = _download(model)
    bundled = bundle_places(places, profile)
    for key in (model.key for model in named if model.key in bundled):
        if "config.json" not in [entry.path for entry in bundled[key].entries]:
            raise InputError(f"{key}: {places[key]} has no config.json. Name a folder written by save_pretrained.")
    return bundled


def bundle_places(places: dict[str, str], profile: str) -> dict[str, Bundle]:
    """Return the bundle of each path or URL."""
    return {name: _bundle(name, place, profile) for name, place in places.items()}


def _bundle(name: str, place: str, profile: str) -> Bundle:
    if name.startswith((DATA_INPUT, EVAL_INPUT)):
        return bundles.of_data(name, place, profile)
    return bundles.of_url(name, place, profile) if is_url(place) else bundles.of_input(Path(place))


def _download(model: NamedModel) -> str:
    from podlaunch_payload.train.tasks import fetch

    try:
        with contextlib.redirect_stdout(sys.stderr), model.naming_errors():
            return str(fetch.download(model.location, model.revision, with_weights=model.needs_weights))
    except InputError:
        raise
    except Exception as error:  # the Hub's client has no one error for being out of reach
        reason = str(error).strip().partition("\n")[0]
        raise UnreachableError(f"{model.location} could not be downloaded for staging: {reason}") from error


def refuse_written_secrets(job: Job, secrets: dict[str, str]) -> None:
    """Raise InputError if the value of a secret appears in the job's variables, arguments or `setup`."""
    written = [*job.env.values(), *job.args, job.setup or ""]
    for name, value in secrets.items():
        # A short value could appear by chance.
        if len(value) >= 8 and any(value in text for text in written):
            raise InputError(
                f"the value of the secret {name} is written in the job, where it would be stored and shown in "
                f"process lists. Have the script read the variable {name} instead."
            )
