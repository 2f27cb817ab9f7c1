"""Shrinks a job so that it takes a few minutes, on CPUs or on its real hosts, and lists what that leaves untested."""

import hashlib
import itertools
import math
import shutil
from pathlib import Path

from podlaunch import engines, paths
from podlaunch.checklist import Check
from podlaunch.deploy import bucket_cache, bundles, variables
from podlaunch.deploy.builds.building import Installer
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.deploy.environments import Builder
from podlaunch.deploy.tasks import Tasks
from podlaunch.engines.plan import Deployment
from podlaunch.errors import InputError, UnreachableError
from podlaunch.progress import Event, Report, ignore
from podlaunch.provision import stacks
from podlaunch.sizing.data_size import DataSize
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.environment import cpu_twin
from podlaunch.spec.job import Job, Limits
from podlaunch.ssh.remote import Remote
from podlaunch.ssh.transfer import download, list_files
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train.dsconfig import matching
from podlaunch_payload.train.patches import rehearsal
from podlaunch_payload.train.recipe import TEACHER_REVISION, Recipe, Strategy, is_local
from podlaunch_payload.train.tasks import fetch, messages, miniature

_ROWS, _HELD_OUT_ROWS = 96, 2
_MIN_LENGTH = 128
_KEPT_CHECKPOINTS = 50  # the rehearsal resumes from an early one
_FULL_SIZE = "memory and speed at full size: `launch plan` estimates them"
_REST_OF_SCRIPT = "what a script does besides loading with transformers and training with Trainer runs at full size"
_ON_PROCESSORS = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def for_processors(job: Job, minutes: float) -> Job:
    """Return the job as it is rehearsed on CPUs, without its store. `job` must have its engine and environment."""
    device = dict(engines.find(job.engine).cpu_variables)
    changes: dict[str, object] = {
        "environment": cpu_twin(job.environment or ""),
        "apt": [],
        "stage": [],
        "ops": [name for name in job.ops if name != "fused_adam"],  # it needs CUDA
    }
    return _shortened(job, minutes, _ON_PROCESSORS | device, store=None).model_copy(update=changes)


def for_own_hosts(job: Job, minutes: float) -> Job:
    """Return the job as it is rehearsed on its real hosts. If it names a bucket, the rehearsal uses that bucket."""
    store = job.checkpoints.store if is_url(job.checkpoints.store or "") else None
    return _shortened(job, minutes, {rehearsal.ON_HOSTS_VARIABLE: "1"}, store)


def _shortened(job: Job, minutes: float, env: dict[str, str], store: str | None) -> Job:
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be a number above 0, not {minutes:g}.")
    changes: dict[str, object] = {
        "env": job.env | env | {"WANDB_MODE": "disabled"},
        "secrets": [name for name in job.secrets if name not in variables.unset(job.secrets)],
        "checkpoints": job.checkpoints.model_copy(update={"store": store, "keep": _KEPT_CHECKPOINTS}),
        "limits": Limits(max_restarts=0, save_seconds=0, stall_seconds=minutes * 60),
    }
    return job.model_copy(update=changes)


def with_few_rows(recipe: Recipe, model: Path, size: DataSize, ranks: int) -> Recipe:
    """Return the recipe with the small model, and enough rows for a few steps on `ranks` ranks.

    `max_length` becomes the length that a quarter of the rows fit in, or 128 tokens if that is more.
    """
    rows = max(_ROWS, rehearsal.STEPS * rehearsal.MAX_BATCH**2 * ranks)
    held_out = _HELD_OUT_ROWS if ranks <= _HELD_OUT_ROWS else rehearsal.MAX_BATCH * ranks
    length = recipe.args.get("max_length", 1024)
    lengths = [tokens for tokens, count in size.lengths or () for _ in range(min(count, 1000))]
    usual = lengths[len(lengths) // 4] if lengths else length
    enough = max(_MIN_LENGTH, usual) if usual else None
    if recipe.trainer_args.get("packing_strategy") == "wrapped":  # text is cut into blocks, so any length will do
        enough = _MIN_LENGTH
    sources = []
    for data, count in itertools.zip_longest(recipe.mixture, size.source_rows):
        held = float(held_out) if isinstance(data.eval, float) and (count or rows) > 4 * held_out else data.eval
        sources.append(data.model_copy(update={"limit": min(data.limit or rows, rows), "eval": held}))
    changes: dict[str, object] = {
        "model": str(model),
        "revision": None,
        "config": {},
        "ask": [],
    }
    if recipe.objective_entry.rows_have_answers:  # a prompt is never cut, and the hosts shorten its completions
        changes["args"] = recipe.args | {"max_length": min(filter(None, (length, enough)), default=None)}
    if recipe.strategy and (own := recipe.strategy.own_config()):
        changes["strategy"] = Strategy(deepspeed=matching.for_any_size(own))
    return recipe.with_mixture(sources).model_copy(update=changes)


def with_teacher(recipe: Recipe, teacher: Path) -> Recipe:
    """Return the recipe with the small teacher."""
    args = {name: value for name, value in recipe.args.items() if name != TEACHER_REVISION}
    return recipe.model_copy(update={"teacher": str(teacher), "args": args})


def small_files(recipe: Recipe, token: str | None, profile: str, into: Path) -> bundles.Bundle:
    """Copy the model's config and tokenizer files to the folder `into`, and return them as a bundle."""
    place = bucket_cache.of_model(recipe.model, profile, ignore)
    try:
        source = Path(place) if is_local(place) else fetch.download_companions(place, recipe.revision, token)
    except InputError:
        raise
    except Exception as error:  # the Hub's client raises many kinds of error when it cannot connect
        reason = str(error).strip().partition("\n")[0]
        raise UnreachableError(f"{place} could not be fetched from the Hub: {reason}") from error
    for name in fetch.needed(list(files.walk(source, lambda relative: Path(relative).name == ".git"))):
        if name.endswith(fetch.COMPANIONS):
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, into / name)
    return bundles.of_input(into)


def miniature_of(
    job: Job,
    environment: EnvironmentRequest,
    source: bundles.Bundle,
    hosts: list[Remote],
    report: Report,
    seed: int = 0,
) -> Path:
    """Return the folder of a miniature of the job's model, which is cached for later rehearsals.

    The first host makes it in the job's environment, which this installs.
    """
    assert job.train
    builder, remote = Builder(hosts, report), hosts[0]
    pinned = Installer(builder, hosts, job.env, report).install(builder.choose(environment))
    changes, trusts_code = job.train.config, job.train.trusts_code
    key = ascii((changes, trusts_code, seed, source.digest, pinned.name, Path(miniature.__file__).read_bytes()))
    cached = paths.cache() / "miniatures" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if cached.exists():
        return cached
    report(Event("phase", "Making the same architecture in miniature"))
    payload, root = bundles.of_payload(), remote.host.folders.root / f"miniature-{cached.name}"
    bundles.place_payload(remote, payload)
    deployment = Deployment(pinned.name, "", payload.digest, environment.variables, python_version=pinned.python)
    tasks = Tasks(job, deployment, variables.passed_on(remote.cluster), [], ignore)
    try:
        bundles.place_in(remote, "the tokenizer", source, root / "source", report)
        request = messages.MiniatureRequest(
            source=str(root / "source"),
            target=str(root / "model"),
            changes=changes,
            trust_remote_code=trusts_code,
            seed=seed,
        )
        tasks.call(remote, messages.MINIATURE, request, "could not shrink the model")
        entries = list_files(remote, request["target"])
        draft = files.temporary_beside(cached)
        draft.mkdir(parents=True)
        download(remote, request["target"], entries, draft, "the model", report)
        if cached.exists():  # another rehearsal has made it in the meantime
            files.remove(draft)
        else:
            draft.rename(cached)
    finally:
        remote.call(filesystem.remove, folder=str(root.parent), patterns=[root.name])
    return cached


def untried(job: Job, target: Cluster, stand_in: Cluster) -> list[Check]:
    """Return a skipped check for each thing that a rehearsal on `stand_in` cannot show of a run on `target`."""
    ranks, own_ranks = (sum(host.slots for host in cluster.hosts) for cluster in (target, stand_in))
    gaps = [_FULL_SIZE]
    gaps += engines.find(job.engine).not_rehearsed(target.accelerator, ranks, own_ranks)
    if target.accelerator == "gpu":
        gaps.append("CUDA, NCCL, 16-bit arithmetic, and optimizers and kernels that need a GPU")
    if job.apt:
        gaps.append(f"installing {', '.join(job.apt)} with apt")
    if stacks.source_of(target.kind).uses_pulumi or (job.checkpoints.store and not target.is_this_machine):
        gaps.append("the bucket, and the cloud's quota and capacity: `launch doctor` checks your credentials")
    gaps += _untried_of_chain(job)
    if not job.train:
        gaps.append(_REST_OF_SCRIPT)
    return [Check("not rehearsed", "skipped", what) for what in gaps]


def _untried_of_chain(job: Job) -> list[str]:
    if job.train and any(is_run(model.location) for model in job.train.models()):
        return ["sending the earlier run's model to the hosts, and merging or continuing its adapter"]
    return []


def untried_on_hosts(job: Job, cluster: Cluster) -> list[Check]:
    """Return a skipped check for each thing that even a rehearsal on the real hosts cannot show."""
    gaps = [_FULL_SIZE]
    if job.train:
        gaps.append("downloading the model's weights, and saving a checkpoint of full size")
    else:
        gaps.append(_REST_OF_SCRIPT)
    gaps += _untried_of_chain(job)
    if cluster.idle_minutes is not None:
        gaps.append("a preemption or maintenance, and the hosts ending themselves: only their permission is checked")
    return [Check("not rehearsed", "skipped", what) for what in gaps]
