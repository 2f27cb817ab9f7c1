"""Checks of the machine that `launch` runs on. Something that the chosen stack does not need is only a warning."""

import functools
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from podlaunch import paths
from podlaunch.checklist import Check, Outcome
from podlaunch.deploy import hostsystem, uv
from podlaunch.deploy.environment_request import read_environment
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.errors import InputError, LaunchError
from podlaunch.progress import size_text
from podlaunch.providers import client_identity
from podlaunch.providers.base import Cloud
from podlaunch.providers.registry import CLOUDS, cloud_of
from podlaunch.provision import pulumi_cli, stacks
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.stackconfig import AnyConfig, CloudConfig
from podlaunch_payload.helper import files

_ENOUGH_FREE_BYTES = 10 * 10**9


def examine(cluster: Cluster | None, config: AnyConfig | None) -> list[Check]:
    """Run the checks for a stack, or for any stack if `cluster` is None. `config` is None except for a cloud stack."""
    if_missing: Outcome = "failed" if config else "warning"
    checks: list[Callable[[], Check]] = [functools.partial(_key, cluster), _hub_token, _disk, _pip_settings]
    checks.append(functools.partial(examine_system, hostsystem.of_this_machine()))
    if config or not cluster:
        checks.insert(0, functools.partial(_pulumi, if_missing))
    if isinstance(config, CloudConfig):
        checks.insert(1, functools.partial(_credentials, cloud_of(config), config, if_missing))
    elif not cluster:
        for cloud in CLOUDS.values():
            checks.insert(1, functools.partial(_credentials, cloud, None, if_missing))
    with ThreadPoolExecutor(len(checks)) as threads:
        return list(threads.map(lambda check: check(), checks))


def examine_system(system: hostsystem.HostSystem) -> Check:
    """Check that this machine can train by itself. If it cannot, it can still launch jobs on other hosts."""
    try:
        uv.target_of(system.platform)
        system.check_can_run(read_environment("cpu", system.platform).variants[-1].lock, "this machine")
    except InputError as error:
        remedy = "The `local` stack and `launch rehearse` need it. Cloud stacks and adopted hosts do not."
        return Check("system", "warning", str(error).partition(". ")[0], remedy)
    return Check("system", "passed", f"{system.platform} with {system.release_name}")


def _pulumi(if_missing: Outcome) -> Check:
    remedy = f"`launch up` offers to install it; or see {pulumi_cli.INSTALL_PAGE}"
    try:
        quiet = os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"}
        done = subprocess.run([pulumi_cli.find(), "version"], env=quiet, capture_output=True, text=True, timeout=30)
    except pulumi_cli.PulumiMissingError:
        return Check("Pulumi", if_missing, "it is not installed, and cloud stacks need it", remedy)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Check("Pulumi", if_missing, f"it does not start: {error}", remedy)
    if done.returncode:
        return Check("Pulumi", if_missing, f"`pulumi version` fails: {done.stderr.strip()}", remedy)
    return Check("Pulumi", "passed", done.stdout.strip())


def _credentials(cloud: Cloud[Any], config: CloudConfig | None, if_missing: Outcome) -> Check:
    name = f"{cloud.name} credentials"
    try:
        return Check(name, "passed", cloud.describe_login(config))
    except (LaunchError, InputError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        advice = cloud.login_advice if if_missing == "failed" else f"{cloud.login_advice} Only its stacks need this."
        return Check(name, if_missing, cause.rstrip("."), advice)


def _key(cluster: Cluster | None) -> Check:
    path = client_identity.key_path()
    if cluster and stacks.source_of(cluster.kind).uses_ssh_config:
        route = cluster.hosts[0].route
        keys = [name for name in route.identity_files if os.path.exists(name)]
        if route.identity_agent or os.environ.get("SSH_AUTH_SOCK"):
            keys.append("an SSH agent")
        if not keys:
            remedy = "Set IdentityFile in your ssh_config and adopt the hosts again, or start an agent."
            return Check("SSH key", "failed", "there is no key file and no agent", remedy)
        return Check("SSH key", "passed", ", ".join(keys))
    if not path.exists():
        return Check("SSH key", "passed", f"{path} is made when a cloud stack first comes up")
    try:
        client_identity.public_key()
    except (OSError, ValueError, TypeError) as error:
        remedy = "Restore it, or remove it and run `launch up` to admit a new one."
        return Check("SSH key", "failed", f"{path} cannot be read: {error}", remedy)
    if path.stat().st_mode & 0o077:
        return Check("SSH key", "warning", f"others can read {path}", f"Run `chmod 600 {path}`.")
    return Check("SSH key", "passed", str(path))


def _hub_token() -> Check:
    import huggingface_hub

    name, export = "Hub token", "Export HF_TOKEN, and list it under the job's `secrets`."
    if not (token := os.environ.get("HF_TOKEN")):
        problem = "your login is not sent to hosts" if huggingface_hub.get_token() else "there is none"
        return Check(name, "warning", f"{problem}, and gated models need one", export)
    try:
        return Check(name, "passed", f"of {huggingface_hub.whoami(token)['name']}")
    except Exception as error:  # the Hub's client raises many kinds of error when it cannot connect
        if getattr(getattr(error, "response", None), "status_code", 0) == 401:
            return Check(name, "failed", "the Hub refuses HF_TOKEN", "Make a new token in your settings at the Hub.")
        return Check(name, "warning", "the Hub could not be asked about HF_TOKEN", "Check the network and HF_ENDPOINT.")


def _disk() -> Check:
    places = {"results": Path.cwd(), "LAUNCH_CACHE": paths.cache(), "LAUNCH_HOME": paths.home()}
    free, what = min((files.free_bytes(folder), what) for what, folder in places.items())
    detail = f"{size_text(free)} free under {places[what]}"
    if free >= _ENOUGH_FREE_BYTES:
        return Check("disk", "passed", detail)
    return Check("disk", "failed" if free < files.LEAST_FREE_BYTES else "warning", detail, "Free some space there.")


def _pip_settings() -> Check:
    try:
        sources = read_sources()
    except InputError as error:
        return Check("pip settings", "failed", str(error), "Hosts install by these settings, so fix them.")
    return Check(
        "pip settings", "passed", "hosts use your own index" if sources.index else "hosts use the public index"
    )
