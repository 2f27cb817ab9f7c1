"""A `train` job's base model and teacher. Each is checked before hosts are made, and has one revision a run."""

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path

from podlaunch.deploy.tasks import Tasks
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report
from podlaunch.runs.record import RunRecord
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload import records
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train import retrying
from podlaunch_payload.train.recipe import MODEL_INPUT, TEACHER_INPUT, NamedModel, Recipe, is_local
from podlaunch_payload.train.tasks import messages

TOKEN = "HF_TOKEN"


@dataclass(frozen=True)
class Fetched:
    """A model's revision, which is fixed for the whole run. `bytes` is 0 until the hosts have fetched it."""

    model: str
    revision: str
    bytes: int


def token_of(job: Job) -> str | None:
    """Return the Hub token that the hosts will have. A login on this machine is of no use to them."""
    return os.environ.get(TOKEN) if TOKEN in job.secrets else None


def check_access(job: Job, report: Report) -> None:
    """Raise InputError if the Hub will refuse one of the job's models to the hosts, or if they could not load it."""
    for model in job.train.models() if job.train and "model" not in job.stage else ():
        if not (is_local(model.location) or is_url(model.location) or is_run(model.location)):
            check_on_hub(job, model, report)


def check_on_hub(job: Job, model: NamedModel, report: Report) -> None:
    """Do as `check_access`, for one model on the Hub."""
    from podlaunch_payload.train.tasks import fetch

    token = token_of(job) or False
    try:
        with model.naming_errors():
            _, names = fetch.look_up(model.location, model.revision, token, model.needs_weights, retrying.FOR_A_CHECK)
        if job.train and model.key == MODEL_INPUT:
            _check_takes_tokens(job.train, names)
    except InputError:
        raise
    except Exception as error:  # the Hub's client has no one error for being out of reach
        reason = str(error).strip().partition("\n")[0]
        report(Event("warning", f"access to {model.location} could not be checked on the Hub: {reason}"))


def check_folder(recipe: Recipe, model: NamedModel, names: list[str]) -> None:
    """Raise InputError if a model folder with the files `names` has no weights to train."""
    from podlaunch_payload.train.tasks import fetch

    loading = recipe.args.get("model_init_kwargs" if model.key == MODEL_INPUT else "teacher_model_init_kwargs")
    names_its_weights = isinstance(loading, dict) and {"subfolder", "gguf_file"} & loading.keys()
    if model.needs_weights and not names_its_weights:
        with model.naming_errors():
            fetch.check_weights(model.location, names)
    _check_takes_tokens(recipe, names)


def _check_takes_tokens(recipe: Recipe, names: list[str]) -> None:
    """Raise InputError if the job has special tokens, and the model's files cannot be extended."""
    if recipe.special_tokens and recipe.method != "scratch" and not fnmatch.filter(names, "model*.safetensors"):
        raise InputError(
            f"train.special_tokens: tokens can be added only to a model in safetensors files, and {recipe.model} has "
            "none. Save the model again with save_pretrained, or remove the tokens."
        )


def fetched(run: RunRecord, key: str = MODEL_INPUT) -> Fetched | None:
    """Return the run's record of its base model or its teacher, or None if no revision is fixed yet."""
    return records.load_if_present(Fetched, record_of(run, key))


def record_of(run: RunRecord, key: str) -> Path:
    return {MODEL_INPUT: run.base_model, TEACHER_INPUT: run.teacher}[key]


def fetch_everywhere(run: RunRecord, model: NamedModel, hosts: list[Remote], tasks: Tasks) -> dict[str, str]:
    """Have every host fetch a model, and return its folder by host name.

    The first host resolves the revision, which then holds for every host and attempt.
    """
    name, record = model.location, record_of(run, model.key)

    def fetch_on(remote: Remote, config_only: bool = False) -> messages.FetchReply:
        earlier = fetched(run, model.key)
        revision = earlier.revision if earlier else model.revision
        return tasks.fetch_model(remote, messages.FetchRequest(name, revision, config_only, model.needs_weights))

    if fetched(run, model.key) is None:
        records.save(record, Fetched(name, fetch_on(hosts[0], config_only=True)["revision"], 0))
    replies = on_each(hosts, fetch_on)
    records.save(record, Fetched(name, replies[0]["revision"], replies[0]["bytes"]))
    return {remote.host.name: reply["folder"] for remote, reply in zip(hosts, replies, strict=True)}
