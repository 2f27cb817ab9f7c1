"""Puts questions to a saved model, in a fresh process on a host."""

import dataclasses
import json

import psutil

from podlaunch.engines.plan import MODEL_INPUT, Deployment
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
from podlaunch_payload.train.tasks import messages

MAX_NEW_TOKENS = 128
_ASKING_SECONDS = 3600


def ask_after_training(run: RunRecord, job: Job, attempt: int, hosts: list[Remote], deployment: Deployment) -> None:
    """The job's own questions, on the host that holds the model. The run has succeeded whatever happens here."""
    if not job.train or not job.train.ask:
        return
    run.report(Event("phase", "Loading the model in a fresh process"))
    try:
        holder = model_host.among(hosts, run, job, attempt, deployment, ignore)
        if holder is None:
            raise LaunchError("no host that answers holds the model.")
        answers = ask(holder, job, job.train.ask, MAX_NEW_TOKENS)
        pairs = [{"question": asked, "answer": answer} for asked, answer in zip(job.train.ask, answers, strict=True)]
        files.write_atomically(run.answers, "".join(json.dumps(pair) + "\n" for pair in pairs).encode())
    except (LaunchError, InputError, OSError, ValueError) as error:
        run.report(Event("warning", f"train.ask: {error}"))
        return
    for pair in pairs:
        run.report(Event("answer", f"Q: {pair['question']}\nA: {pair['answer']}"))


def memory_needed(run: RunRecord) -> int:
    """On a CPU, weights of 16 bits are loaded as 32."""
    stored = sum(path.stat().st_size for path in (run.results / "model").glob("*") if path.is_file())
    if (run.results / "model" / ADAPTER_CONFIG).exists():
        own, from_hub = Definition.load(run.folder).inputs.get(MODEL_INPUT), models.fetched(run)
        stored += sum(entry.size for entry in own.entries) if own else from_hub.bytes if from_hub else 0
    return 2 * stored


def memory_here() -> int:
    return psutil.virtual_memory().available


def ask(holder: ModelHost, job: Job, questions: list[str], max_new_tokens: int) -> list[str]:
    request: messages.GenerateRequest = {
        "model": str(holder.model),
        "base": holder.base,
        "revision": holder.revision,
        "four_bit": bool(job.train and job.train.method == "qlora"),
        "trust_remote_code": holder.trusts_remote_code,
        "questions": questions,
        "max_new_tokens": max_new_tokens,
    }
    quiet = dataclasses.replace(holder.tasks, report=ignore)
    replies = quiet.call(
        holder.remote, messages.GENERATE, request, "could not load the model and ask it", _ASKING_SECONDS
    )
    return [Masker(quiet.hidden).mask(answer) for answer in replies]
