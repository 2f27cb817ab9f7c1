"""The table of engines. An engine is a subclass of `Engine`, an entry in `ENGINES` and a name in `job.EngineName`."""

from podlaunch.engines import deepspeed, jax, plain, torchrun, xla
from podlaunch.engines.base import Engine, Environment
from podlaunch.errors import InputError
from podlaunch.spec import save_pattern
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.environment import JAX_FAMILIES, TORCH_FAMILIES, build_of, cpu_twin
from podlaunch.spec.job import Job
from podlaunch_payload.yamlfile import Document

# The order is the order of preference, for an environment that has the packages of several engines.
ENGINES: dict[str, Engine] = {
    engine.name: engine
    for engine in (xla.Spawn(), xla.Spmd(), deepspeed.DeepSpeed(), torchrun.Torchrun(), jax.Jax(), plain.Plain())
}


def find(name: str | None) -> Engine:
    """Return the engine with this name. A job's `engine` is None only until its defaults are filled in."""
    if name is None or name not in ENGINES:
        raise InputError(f"engine: there is no engine '{name}'. Choose one of {', '.join(ENGINES)}.")
    return ENGINES[name]


def default_for(job: Job, environment: str, packages: set[str]) -> Engine:
    """Return the engine for a job that names none, going by its environment's name and packages."""
    if cpu_twin(environment) in [build_of(family, "cpu") for family in JAX_FAMILIES]:
        return ENGINES["jax"]
    if job.is_shell:  # a shell script starts its own ranks
        return ENGINES["plain" if "torch" in packages or "jax" not in packages else "jax"]
    if cpu_twin(environment) in [build_of(family, "cpu") for family in TORCH_FAMILIES]:
        return ENGINES["torchrun"]  # as these trainers' own commands use, with or without DeepSpeed
    if job.train and xla.PACKAGE in packages:
        return ENGINES["xla-spmd"]
    return next((engine for engine in ENGINES.values() if engine.package in packages), ENGINES["plain"])


def check_job(job: Job, environment: Environment, cluster: Cluster, document: Document) -> None:
    """Raise InputError unless the job's engine, its environment and the stack go together."""
    engine = find(job.engine)
    if xla.PACKAGE in environment.package_names and engine.package != xla.PACKAGE:
        xla.check_under_other_engine(job, environment, cluster, document)
    engine.check_job(job, environment, cluster, document)
    save_pattern.check_for_hosts(job.checkpoints, len(hosts_used(cluster, job, environment.variables).hosts), document)


def ranks_on(cluster: Cluster, engine: str | None) -> int:
    """Return the number of parts that the named engine splits a step's batch into."""
    return find(engine).ranks(cluster)


def hosts_used(cluster: Cluster, job: Job, environment_variables: dict[str, str]) -> Cluster:
    """Return the part of a stack that a job runs on."""
    return find(job.engine).hosts_used(cluster, environment_variables | job.env)
