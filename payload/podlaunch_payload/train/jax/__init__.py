"""The `jax` engine's part on a host. `checkpoints` and `metrics` are for users' scripts too."""

# Set until a process has joined, so that its children do not join as well.
COORDINATOR_VARIABLE = "LAUNCH_JAX_COORDINATOR"
# The stack's platform as JAX names it, and how many devices all hosts have.
PLATFORM_VARIABLE, DEVICES_VARIABLE = "LAUNCH_JAX_PLATFORM", "LAUNCH_JAX_DEVICES"
# A folder of this host alone for JAX's compile cache, which outlives the run.
CACHE_VARIABLE = "LAUNCH_JAX_CACHE"
# The folder of a checkpoint that holds Orbax's files.
STATE_FOLDER = "state"


def uses_accelerator(variables: dict[str, str]) -> bool:
    """Return whether a job must use the stack's accelerators. Only `JAX_PLATFORMS=cpu` lets it leave them idle."""
    return variables.get("JAX_PLATFORMS") != "cpu"
