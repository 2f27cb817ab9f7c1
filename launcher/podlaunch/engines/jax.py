"""One process on each host, which sees the devices of all."""

from podlaunch.engines.placement import Launch, Placement
from podlaunch.engines.xla import devices_of
from podlaunch_payload.train.jax import CACHE_VARIABLE, COORDINATOR_VARIABLE, DEVICES_VARIABLE, PLATFORM_VARIABLE


def launch(place: Placement) -> Launch:
    cluster, address = place.cluster, place.rendezvous_address
    place.insist_on_even_slots("jax")
    env = {
        COORDINATOR_VARIABLE: f"{f'[{address}]' if ':' in address else address}:{place.rendezvous_port}",
        PLATFORM_VARIABLE: cluster.accelerator,
        DEVICES_VARIABLE: str(devices_of(cluster)),
        CACHE_VARIABLE: str(cluster.hosts[place.worker].folders.ops(place.environment) / f"jax-{place.worker}"),
    }
    # GPU hosts share out the tuning of kernels while they compile, so one that missed its cache would wait for ever
    # for one that did not.
    if cluster.accelerator == "tpu" or (cluster.accelerator == "gpu" and len(cluster.hosts) == 1):
        env["JAX_COMPILATION_CACHE_DIR"] = env[CACHE_VARIABLE]
    if cluster.accelerator == "cpu" and place.slots > 1:
        env["JAX_NUM_CPU_DEVICES"] = str(place.slots)
    return Launch(
        command=place.rank_command,
        ranks=1,
        env=env,
        interpreter_flags=["-P", "-m", "podlaunch_payload.train.jax.start"],
        payload_flags=["--keras"],
    )
