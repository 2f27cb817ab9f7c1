"""The `jax` engine's part on a host. `checkpoints` and `metrics` are for users' scripts too."""

import re
import sys

from podlaunch_payload.errors import InputError

# Set until a process has joined, so that its children do not join as well.
COORDINATOR_VARIABLE = "LAUNCH_JAX_COORDINATOR"
# The stack's platform as JAX names it, and how many devices all hosts have.
PLATFORM_VARIABLE, DEVICES_VARIABLE = "LAUNCH_JAX_PLATFORM", "LAUNCH_JAX_DEVICES"
# A folder of this host alone for JAX's compile cache, which outlives the run.
CACHE_VARIABLE = "LAUNCH_JAX_CACHE"
# The folder of a checkpoint that holds Orbax's files.
STATE_FOLDER = "state"
# The first release of Orbax that podlaunch can make work without a shared disk. It needs JAX 0.4.34 or later.
OLDEST_ORBAX = "0.11.0"


def uses_accelerator(variables: dict[str, str]) -> bool:
    """Return whether a job must use the stack's accelerators. Only `JAX_PLATFORMS=cpu` lets it leave them idle."""
    return variables.get("JAX_PLATFORMS") != "cpu"


def has_orbax(oldest: str) -> bool:
    """Return whether the Orbax that this process has imported is that release or a later one."""
    return _numbers(_orbax_version()) >= _numbers(oldest)


def old_orbax_error(action: str, oldest: str = OLDEST_ORBAX) -> InputError:
    return InputError(
        f"orbax-checkpoint {_orbax_version()} is too old to {action}. Put orbax-checkpoint>={oldest} and a JAX "
        "that suits it in the job's requirements, or use `environment: jax`."
    )


def _orbax_version() -> str:
    return str(sys.modules["orbax.checkpoint"].__version__)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
