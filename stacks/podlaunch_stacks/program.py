"""The program of podlaunch's Pulumi projects: from the stack's file to its `cluster` output."""

import gc
import pkgutil
from pathlib import Path

import pulumi

from podlaunch.errors import InputError, LaunchError
from podlaunch.spec import cloud_names, outputs
from podlaunch.spec.stack import read_config, stack_files

_GC_THRESHOLD = 50_000  # importing a cloud's resources makes many objects and no garbage


def export_cluster() -> None:
    """Declare the hosts that the stack's file asks for, and export them as `cluster`.

    The settings are read from the file, as `launch` reads them, so that the two cannot disagree.
    """
    gc.set_threshold(_GC_THRESHOLD)
    stack = pulumi.get_stack()
    try:
        path = stack_files(Path()).get(stack)
        config = read_config(path) if path else None
        if config is None or config.component is None:
            raise InputError(f"Pulumi.{stack}.yaml sets no podlaunch:kind. Start from a copy of another stack's file.")
        component = pkgutil.resolve_name(f"podlaunch_stacks.{config.component}")
        pulumi.export(outputs.NAME, component(f"podlaunch-{cloud_names.slug(stack, 20)}", config).cluster)
    except (InputError, LaunchError) as error:
        raise pulumi.RunError(str(error)) from None
