"""The base model of a `train` job: checked before hosts are made, then fetched by each at one revision."""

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
    model: str
    revision: str
    bytes: int


def token_of(job: Job) -> str | None:
    """The one that the hosts will have. A login on this machine is of no use to them."""
    return os.environ.get(TOKEN) if TOKEN in job.secrets else None


def check_access(job: Job, report: Report) -> None:
    """Raises InputError if the hosts will be refused the model, or could not train it."""
    if not job.train or is_local(job.train.model) or is_url(job.train.model) or "model" in job.stage:
        return
    from podlaunch_payload.train.tasks import fetch

    needs_weights = job.train.method != "scratch"
    try:
        fetch.look_up(job.train.model, job.train.revision, token_of(job) or False, needs_weights, retrying.FOR_A_CHECK)
    except InputError:
        raise
    except Exception as error:  # the Hub's client has no one error for being out of reach
        said = str(error).strip().partition("\n")[0]
        report(Event("warning", f"the Hub could not say whether {job.train.model} can be had: {said}"))


def check_folder(recipe: Recipe, names: list[str]) -> None:
    """Raises InputError if a model that is sent to the hosts, with these files, has no weights to train."""
    from podlaunch_payload.train.tasks import fetch

    loading = recipe.args.get("model_init_kwargs")
    names_its_own = isinstance(loading, dict) and {"subfolder", "gguf_file"} & loading.keys()
    if recipe.method != "scratch" and not names_its_own:
        fetch.check_weights(recipe.model, names)


def fetched(run: RunRecord) -> Fetched | None:
    return records.load_if_present(Fetched, run.base_model)


def forget(run: RunRecord) -> None:
    run.base_model.unlink(missing_ok=True)


def fetch_everywhere(run: RunRecord, recipe: Recipe, hosts: list[Remote], tasks: Tasks) -> dict[str, str]:
    """Each host's folder, by the host's name. The first answer settles the revision for every host and attempt."""

    def ask(remote: Remote, config_only: bool = False) -> messages.FetchReply:
        revision = earlier.revision if (earlier := fetched(run)) else recipe.revision
        with_weights = recipe.method != "scratch"
        return tasks.fetch_model(remote, messages.FetchRequest(recipe.model, revision, config_only, with_weights))

    if fetched(run) is None:
        records.save(run.base_model, Fetched(recipe.model, ask(hosts[0], config_only=True)["revision"], 0))
    answers = on_each(hosts, ask)
    records.save(run.base_model, Fetched(recipe.model, answers[0]["revision"], answers[0]["bytes"]))
    return {remote.host.name: answer["folder"] for remote, answer in zip(hosts, answers, strict=True)}
