"""The program of podlaunch's Pulumi projects: from the stack's file to its `cluster` output."""

import importlib
from pathlib import Path

import pulumi

from podlaunch.errors import InputError, LaunchError
from podlaunch.spec import cloud_names, outputs
from podlaunch.spec.stack import read_config, stack_files

# By name, since each cloud's SDK takes seconds to import.
_COMPONENTS = {"local": "LocalHosts", "tpu": "TpuSlice", "ec2": "Ec2Hosts"}


def export_cluster() -> None:
    """The settings are read from the file, as `launch` reads them, so that the two cannot disagree."""
    stack = pulumi.get_stack()
    try:
        path = stack_files(Path()).get(stack)
        config = read_config(path) if path else None
        if config is None or config.kind not in _COMPONENTS:
            raise InputError(f"Pulumi.{stack}.yaml sets no podlaunch:kind. Start from a copy of another stack's file.")
        component = getattr(importlib.import_module(f"podlaunch_stacks.{config.kind}"), _COMPONENTS[config.kind])
        pulumi.export(outputs.NAME, component(f"podlaunch-{cloud_names.slug(stack, 20)}", config).cluster)
    except (InputError, LaunchError) as error:
        raise pulumi.RunError(str(error)) from None
