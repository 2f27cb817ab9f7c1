"""Puts questions to a saved model, in a fresh process on a host."""

import dataclasses
import json

import psutil

from podlaunch.engines.plan import Deployment
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import Event, ignore
from podlaunch.runs import models
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.results import model_host
from podlaunch.runs.results.model_host import ModelHost
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote
from podlaunch_payload.agent.masking import Masker
from podlaunch_payload.helper import files
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG
from podlaunch_payload.train.recipe import MODEL_INPUT
from podlaunch_payload.train.tasks import messages

MAX_NEW_TOKENS = 128
_GENERATE_SECONDS = 3600


def ask_after_training(run: RunRecord, job: Job, attempt: int, hosts: list[Remote], deployment: Deployment) -> None:
    """Ask the job's `train.ask` questions on the host that holds the model. A failure here is only a warning."""
    if not job.train or not job.train.ask:
        return
    run.report(Event("phase", "Loading the model in a fresh process"))
    try:
        host = model_host.among(hosts, run, job, attempt, deployment, ignore)
        if host is None:
            raise LaunchError("no host that answers holds the model.")
        answers = ask(host, job, job.train.ask, MAX_NEW_TOKENS)
        pairs = [
            {"question": question, "answer": answer} for question, answer in zip(job.train.ask, answers, strict=True)
        ]
        files.write_atomically(run.answers, "".join(json.dumps(pair) + "\n" for pair in pairs).encode())
    except (LaunchError, InputError, OSError, ValueError) as error:
        run.report(Event("warning", f"train.ask: {error}"))
        return
    for pair in pairs:
        run.report(Event("answer", f"Q: {pair['question']}\nA: {pair['answer']}"))


def memory_needed(run: RunRecord) -> int:
    """Return the bytes of memory needed to load the run's model, and an adapter's base, on a CPU."""
    weight_bytes = sum(path.stat().st_size for path in (run.results / "model").glob("*") if path.is_file())
    if (run.results / "model" / ADAPTER_CONFIG).exists():
        definition = Definition.load(run.folder)
        local_base, hub_base = definition.inputs.get(MODEL_INPUT), models.fetched(run)
        if linked := model_host.linked_base(run, definition, run.results / "model"):
            weight_bytes += linked.size
        elif local_base:
            weight_bytes += sum(entry.size for entry in local_base.entries)
        elif hub_base:
            weight_bytes += hub_base.bytes
    return 2 * weight_bytes  # on a CPU, 16-bit weights are loaded as 32-bit


def memory_here() -> int:
    """Return the bytes of memory that are available on this machine."""
    return psutil.virtual_memory().available


def ask(host: ModelHost, job: Job, questions: list[str], max_new_tokens: int) -> list[str]:
    """Return the model's answers, with secrets masked."""
    request: messages.GenerateRequest = {
        "model": str(host.model),
        "base": host.base,
        "revision": host.revision,
        "four_bit": bool(job.train and job.train.method == "qlora"),
        "trust_remote_code": host.trusts_remote_code,
        "questions": questions,
        "max_new_tokens": max_new_tokens,
    }
    quiet = dataclasses.replace(host.tasks, report=ignore)
    replies = quiet.call(
        host.remote, messages.GENERATE, request, "could not load the model and ask it", _GENERATE_SECONDS
    )
    return [Masker(quiet.hidden).mask(answer) for answer in replies]
