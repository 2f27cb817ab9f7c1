"""JAX: one process on each host, which sees the devices of all hosts."""

import dataclasses
from pathlib import Path

from podlaunch.engines import xla
from podlaunch.engines.base import Engine, Environment
from podlaunch.engines.placement import Launch, Placement
from podlaunch.engines.sharding import Sharding
from podlaunch.errors import InputError
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.environment import FAMILIES, USUAL
from podlaunch.spec.job import Job
from podlaunch_payload.train import jax
from podlaunch_payload.train.keras import settings
from podlaunch_payload.train.recipe import Recipe
from podlaunch_payload.yamlfile import Document


class Jax(Engine):
    name = package = "jax"
    # Keras compiles through XLA too, and so computes as the torch_xla trainer does.
    trainer = dataclasses.replace(
        xla.TRAINER,
        name="keras",
        package="keras-hub",
        needs=(),
        tested_in="keras-cpu",
        added_packages=(),
        tracker_packages={"tensorboard": "tensorboardx"},
    )
    libraries = ("jax",)

    def launch(self, place: Placement) -> Launch:
        cluster = place.cluster
        place.require_even_slots(self.name)
        cache = str(cluster.hosts[place.worker].folders.ops(place.environment) / f"jax-{place.worker}")
        env = {
            jax.COORDINATOR_VARIABLE: coordinator_address(place.rendezvous_address, place.rendezvous_port),
            jax.PLATFORM_VARIABLE: cluster.accelerator,
            jax.DEVICES_VARIABLE: str(self.ranks(cluster)),
            jax.CACHE_VARIABLE: cache,
        }
        # GPU hosts divide the tuning of kernels among them while they compile. A host that missed its cache would
        # wait forever for a host that hit it.
        if cluster.accelerator == "tpu" or (cluster.accelerator == "gpu" and len(cluster.hosts) == 1):
            env["JAX_COMPILATION_CACHE_DIR"] = cache
        if cluster.accelerator == "cpu" and place.slots > 1:
            env["JAX_NUM_CPU_DEVICES"] = str(place.slots)
        return Launch(
            command=place.rank_command,
            ranks=1,
            env=env,
            interpreter_flags=["-P", "-m", "podlaunch_payload.train.jax.start"],
            payload_flags=["--keras"],
        )

    def ranks(self, cluster: Cluster) -> int:
        return xla.count_devices(cluster)

    def device_kind(self, cluster: Cluster, variables: dict[str, str]) -> str:
        return cluster.accelerator if jax.uses_accelerator(variables) else "cpu"

    def default_environment(self, job: Job, accelerator: str) -> str:
        # These name families of environments. The build for the accelerator is chosen afterwards.
        return "keras" if job.train else "jax"

    def shardings(self, recipe: Recipe, device_kind: str) -> list[Sharding]:
        return [Sharding("Keras ModelParallel", shards_weights=True, loads_once_per_host=True)]

    def check_job(self, job: Job, environment: Environment, cluster: Cluster, document: Document) -> None:
        platform = (environment.variables | job.env).get("JAX_PLATFORMS", "").partition(",")[0]
        if platform in ("tpu", "cuda") and platform != USUAL[cluster.accelerator]:
            family = environment.label.partition("-")[0]
            advice = f"Say `environment: {family}`, for the build that suits it." if family in FAMILIES else "Unset it."
            raise document.error(
                ("environment",), f"JAX_PLATFORMS has {platform}, which stack {cluster.stack} lacks. {advice}"
            )
        if job.train:
            settings.check(job.train, document)

    def check_model_type(self, model_type: str) -> None:
        if model_type not in settings.MODEL_TYPES:
            raise InputError(settings.WRONG_MODEL.format(model_type))

    def check_resume_from(self, folder: Path, is_zero: bool) -> None:
        raise InputError("--resume-from: Keras cannot resume from a Trainer's checkpoint. Choose another engine.")


def coordinator_address(address: str, port: int) -> str:
    """Return `address:port`, with brackets around an IPv6 address."""
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
