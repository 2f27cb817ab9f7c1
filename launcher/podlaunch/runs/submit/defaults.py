"""Fills in a job's engine and environment for its stack, and refuses those that do not go together."""

from podlaunch.deploy.environment_request import EnvironmentRequest, read_wanted
from podlaunch.engines import JAX, ON_XLA, xla
from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.environment import FAMILIES, USUAL, build_of, bundled_environments, cpu_twin, is_among
from podlaunch.spec.job import EngineName, Job
from podlaunch.spec.jobfile import JobFile
from podlaunch_payload.train import arguments, fields, requisites
from podlaunch_payload.train.keras import settings
from podlaunch_payload.train.xla import unsupported
from podlaunch_payload.yamlfile import Document

_PAYLOAD_NEEDS = ("openpyxl", "pydantic", "ruamel-yaml")
_ENGINE_NEEDS: dict[EngineName, str] = {
    "xla-spawn": "torch-xla",
    "xla-spmd": "torch-xla",
    "deepspeed": "deepspeed",
    "torchrun": "torch",
    "jax": "jax",
}
_TRACKERS = ("tensorboard", "wandb")
_XLA_PLATFORM = "linux-x86_64"


def choose_environment(job_file: JobFile, cluster: Cluster) -> tuple[Job, EnvironmentRequest]:
    """The job with its engine and environment filled in, and what that environment is to hold."""
    job, document = job_file.job, job_file.document
    environment = job.environment or _usual_environment(job, cluster, document)
    build = _build_for(environment, cluster, document)
    wanted = read_wanted(build, cluster.platform, job_file.folder).plus(job.requirements)
    packages = wanted.package_names
    engine = job.engine or _usual_engine(job, environment, packages)
    trainer = "keras-hub" if engine == JAX else "trl"
    # Only a complete lock shows what is absent; otherwise it may come in as a dependency.
    if not wanted.unlocked:
        for key, needed in (("engine", _ENGINE_NEEDS.get(engine)), ("train", trainer if job.train else None)):
            if needed and needed not in packages:
                usual = _usual_environment(job.model_copy(update={"engine": engine}), cluster, document)
                problem = f"needs {needed}, which the environment lacks. Use `environment: {usual}`, or add it."
                raise document.error((key,), problem)
    job = job.model_copy(update={"engine": engine, "environment": environment})
    if engine in xla.NAMES or "torch-xla" in packages:
        _check_xla(job, wanted, cluster, document)
    if engine == JAX:
        _check_jax(job, wanted, cluster, document)
    _check_platform(wanted, cluster, document)
    if job.train:
        arguments.refuse_for(fields.trainer_of(engine), job.train.args, document)
        _check_requisites(job, wanted, cluster, document)
        if job.train.strategy and engine != "deepspeed":
            raise document.error(("train", "strategy"), f"ZeRO needs `engine: deepspeed`, and this job has {engine}.")
        needs = (*_PAYLOAD_NEEDS, *["peft"] * (engine != JAX), *["bitsandbytes"] * (job.train.method == "qlora"))
        needs += _trackers(job, document)
        wanted = wanted.plus([name for name in needs if name not in packages])
    return job, wanted


def _usual_environment(job: Job, cluster: Cluster, document: Document) -> str:
    if job.engine == "plain" and not job.train:
        return "minimal"
    if job.engine == JAX:
        return "keras" if job.train else "jax"
    if job.engine in xla.NAMES and cluster.accelerator == "gpu":
        raise document.error(
            ("engine",),
            f"{job.engine} cannot use the GPUs of stack {cluster.stack}. Use deepspeed or torchrun, or say "
            "`environment: xla-cpu` to leave them idle.",
        )
    if job.engine and job.engine not in xla.NAMES and cluster.accelerator == "tpu":
        raise document.error(
            ("engine",),
            f"{job.engine} cannot use the TPUs of stack {cluster.stack}. Use {' or '.join(ON_XLA)}, or say "
            "`environment: cpu` to leave them idle.",
        )
    return "xla-cpu" if job.engine in xla.NAMES and cluster.accelerator == "cpu" else USUAL[cluster.accelerator]


def _check_requisites(job: Job, wanted: EnvironmentRequest, cluster: Cluster, document: Document) -> None:
    """Refuse arguments that need a package which the environment lacks, or a precision that cannot be had."""
    args = job.train.args if job.train else {}
    # A package may also come in as a dependency of an unlocked one, or by `setup`.
    is_complete = not wanted.unlocked and not job.setup
    for name, package in requisites.packages(args):
        if is_complete and package not in wanted.package_names:
            problem = f"needs {package}, which the environment lacks. Add `requirements: [{package}]` to the job."
            raise document.error(("train", "args", name), problem)
    # Only here, so that a trainer that lacks one of the two has said which to keep.
    for first, second in (("bf16", "fp16"), ("bf16_full_eval", "fp16_full_eval")):
        if args.get(first) and args.get(second):
            raise document.error(("train", "args", second), f"cannot go with {first}. Keep one of the two.")
    gpu = hardware.find_gpu(cluster.device_name)
    if args.get("tf32") and gpu and not gpu.has_bf16:  # both came with Ampere
        raise document.error(("train", "args", "tf32"), f"the GPUs of stack {cluster.stack} have no tf32. Remove it.")


def _trackers(job: Job, document: Document) -> tuple[str, ...]:
    """The packages for `report_to`."""
    named = job.train.args.get("report_to") if job.train else None
    trackers = tuple(name for name in _TRACKERS if name in (named if isinstance(named, list) else [named]))
    is_online = job.env.get("WANDB_MODE", "online") == "online"
    if "wandb" in trackers and is_online and "WANDB_API_KEY" not in (*job.secrets, *job.env):
        problem = "hosts have no login to W&B. Export WANDB_API_KEY, and list it under `secrets`."
        raise document.error(("train", "args", "report_to"), problem)
    return trackers + ("tensorboardx",) * (job.engine == JAX and "tensorboard" in trackers)


def _build_for(name: str, cluster: Cluster, document: Document) -> str:
    if name not in FAMILIES:
        return name
    if (build := build_of(name, cluster.accelerator)) not in bundled_environments():
        problem = f"{name} has no pinned build for the GPUs of stack {cluster.stack}."
        raise document.error(("environment",), f"{problem} Give a requirements.txt with it and jax[cuda13].")
    return build


def _usual_engine(job: Job, environment: str, packages: set[str]) -> EngineName:
    if cpu_twin(environment) in [build_of(family, "cpu") for family in FAMILIES]:
        return "jax"
    if job.is_shell:  # it starts its own ranks
        return "plain" if "torch" in packages or "jax" not in packages else "jax"
    if job.train and "torch-xla" in packages:
        return "xla-spmd"
    return next((name for name, needed in _ENGINE_NEEDS.items() if needed in packages), "plain")


def _check_platform(wanted: EnvironmentRequest, cluster: Cluster, document: Document) -> None:
    if wanted.platforms and not is_among(cluster.platform, wanted.platforms):
        places = " and ".join(wanted.platforms)
        problem = f"{wanted.label} is built for {places} alone, and stack {cluster.stack} is {cluster.platform}."
        raise document.error(("environment",), f"{problem} Choose another environment, or another stack.")


def _check_xla(job: Job, wanted: EnvironmentRequest, cluster: Cluster, document: Document) -> None:
    if cluster.platform != _XLA_PLATFORM:
        problem = f"torch_xla is built for {_XLA_PLATFORM} alone, and stack {cluster.stack} is {cluster.platform}."
        raise document.error(("engine",), f"{problem} Adopt a Linux host for it.")
    if wanted.variables.get("PJRT_DEVICE") == "TPU" and cluster.accelerator != "tpu":
        raise document.error(("environment",), f"stack {cluster.stack} has no TPUs. Use xla-cpu, or leave this out.")
    if job.is_shell and job.engine in xla.NAMES:
        raise document.error(("script",), f"{job.engine} runs Python. Name the script that this one starts.")
    if job.train and job.engine not in xla.NAMES:
        raise document.error(("engine",), f"beside torch_xla, `train` needs {' or '.join(xla.NAMES)}. Choose one.")
    if job.train:
        unsupported.check(job.train, document)


def _check_jax(job: Job, wanted: EnvironmentRequest, cluster: Cluster, document: Document) -> None:
    platform = (wanted.variables | job.env).get("JAX_PLATFORMS", "").partition(",")[0]
    if platform in ("tpu", "cuda") and platform != USUAL[cluster.accelerator]:
        family = wanted.label.partition("-")[0]
        advice = f"Say `environment: {family}`, for the build that suits it." if family in FAMILIES else "Unset it."
        raise document.error(
            ("environment",), f"JAX_PLATFORMS has {platform}, which stack {cluster.stack} lacks. {advice}"
        )
    if job.train:
        settings.check(job.train, document)
