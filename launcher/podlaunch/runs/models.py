"""The base model of a `train` job. It is checked before hosts are made, then each fetches the same revision."""

import os
from dataclasses import dataclass

from podlaunch.deploy.tasks import Tasks
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report
from podlaunch.runs.record import RunRecord
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload import records
from podlaunch_payload.locations import is_url
from podlaunch_payload.train import retrying
from podlaunch_payload.train.recipe import Recipe, is_local
from podlaunch_payload.train.tasks import messages

TOKEN = "HF_TOKEN"


@dataclass(frozen=True)
class Fetched:
    """The base model's revision, which is fixed for the whole run. `bytes` is 0 until the hosts have fetched it."""

    model: str
    revision: str
    bytes: int


def token_of(job: Job) -> str | None:
    """Return the Hub token that the hosts will have. A login on this machine is of no use to them."""
    return os.environ.get(TOKEN) if TOKEN in job.secrets else None


def check_access(job: Job, report: Report) -> None:
    """Raise InputError if the Hub will refuse the model to the hosts, or if they could not train it."""
    if not job.train or is_local(job.train.model) or is_url(job.train.model) or "model" in job.stage:
        return
    from podlaunch_payload.train.tasks import fetch

    needs_weights = job.train.method != "scratch"
    try:
        fetch.look_up(job.train.model, job.train.revision, token_of(job) or False, needs_weights, retrying.FOR_A_CHECK)
    except InputError:
        raise
    except Exception as error:  # the Hub's client has no one error for being out of reach
        reason = str(error).strip().partition("\n")[0]
        report(Event("warning", f"access to {job.train.model} could not be checked on the Hub: {reason}"))


def check_folder(recipe: Recipe, names: list[str]) -> None:
    """Raise InputError if a model folder with the files `names` has no weights to train."""
    from podlaunch_payload.train.tasks import fetch

    loading = recipe.args.get("model_init_kwargs")
    names_its_weights = isinstance(loading, dict) and {"subfolder", "gguf_file"} & loading.keys()
    if recipe.method != "scratch" and not names_its_weights:
        fetch.check_weights(recipe.model, names)


def fetched(run: RunRecord) -> Fetched | None:
    """Return the run's record of its base model, or None if no revision is fixed yet."""
    return records.load_if_present(Fetched, run.base_model)


def fetch_everywhere(run: RunRecord, recipe: Recipe, hosts: list[Remote], tasks: Tasks) -> dict[str, str]:
    """Have every host fetch the model, and return its folder by host name.

    The first host resolves the revision, which then holds for every host and attempt.
    """

    def fetch_on(remote: Remote, config_only: bool = False) -> messages.FetchReply:
        earlier = fetched(run)
        revision = earlier.revision if earlier else recipe.revision
        with_weights = recipe.method != "scratch"
        return tasks.fetch_model(remote, messages.FetchRequest(recipe.model, revision, config_only, with_weights))

    if fetched(run) is None:
        records.save(run.base_model, Fetched(recipe.model, fetch_on(hosts[0], config_only=True)["revision"], 0))
    replies = on_each(hosts, fetch_on)
    records.save(run.base_model, Fetched(recipe.model, replies[0]["revision"], replies[0]["bytes"]))
    return {remote.host.name: reply["folder"] for remote, reply in zip(hosts, replies, strict=True)}
