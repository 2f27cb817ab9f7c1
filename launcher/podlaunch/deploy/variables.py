"""The environment variables that a job gets from this machine. They are sent as data, and never stored."""

import os
from pathlib import Path

from podlaunch.deploy.environments import PROXY_VARIABLES
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.errors import InputError
from podlaunch.spec.cluster import Cluster
from podlaunch_payload.helper import devices

_HUB = (
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_XET_HIGH_PERFORMANCE",
)
_THIS_MACHINE = (
    *PROXY_VARIABLES,
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "HF_HUB_OFFLINE"),
)
# A local host is in no cloud, so libraries have no metadata server to look for.
_NO_CLOUD = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "JAX_PLATFORMS": "cpu"}


def unset(names: list[str]) -> list[str]:
    return [name for name in names if not os.environ.get(name)]


def secret_values(names: list[str]) -> dict[str, str]:
    """Return the values of the job's secrets. Raise InputError if one is not set."""
    if missing := unset(names):
        raise InputError(
            f"secrets: {', '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set in your environment. "
            f"Run `export {missing[0]}=...` first."
        )
    return {name: os.environ[name] for name in names}


def passed_on(cluster: Cluster) -> dict[str, str]:
    """Return the variables that the cluster's hosts get from this machine, without the job's secrets."""
    names = (*_HUB, *(_THIS_MACHINE if cluster.is_this_machine else ()))
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", **{name: os.environ[name] for name in names if name in os.environ}}
    if cluster.is_this_machine:
        threads = max(1, (os.cpu_count() or 1) // sum(host.slots for host in cluster.hosts))
        # The user's cache of models but not their login, which a real host would not have either.
        variables |= {**_NO_CLOUD, "HF_HUB_CACHE": str(_hub_cache()), "OMP_NUM_THREADS": str(threads)}
        variables |= read_sources().installer_variables  # a local host's home has no pip.conf
        # Where there are TPU chips, `import torch_xla` needs the metadata server to learn their version.
        if not devices.tpu_chips():
            variables["TPU_SKIP_MDS_QUERY"] = "1"
    return variables


def confidential(variables: dict[str, str], secret_names: list[str]) -> list[str]:
    """Return the names of the variables whose values are masked: secrets, and URLs with a password."""
    return [name for name, value in variables.items() if name in secret_names or ("://" in value and "@" in value)]


def _hub_cache() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser().absolute()
