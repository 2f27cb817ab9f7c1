"""Locks a job's requirements before a cloud stack's hosts are made, so that a mistake in them costs nothing."""

import contextlib

from podlaunch.deploy import resolving
from podlaunch.deploy.environment_request import EnvironmentRequest, Variant
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.errors import InputError
from podlaunch.progress import Report, ignore
from podlaunch.providers.registry import kind_of
from podlaunch.provision import stacks
from podlaunch.runs import version_checks
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.hardware import IMAGES, Image
from podlaunch.spec.stackconfig import CloudConfig


def lock_ahead(environment: EnvironmentRequest, cluster: Cluster, report: Report) -> None:
    """Lock the requirements for each image that the hosts may have. Raise InputError if that works for none.

    Local and adopted hosts exist already, so they are asked what they have when the environment is built.
    """
    if not environment.unlocked or not version_checks.is_locked_ahead(environment, cluster):
        return
    images, failures = possible_images(cluster), []
    for image in images:
        try:
            _lock_for(image, environment, cluster.platform, report)
        except InputError as error:
            failures.append(error)
        report = ignore  # the other images would repeat the same progress
    if len(failures) == len(images):
        raise failures[0]


def possible_images(cluster: Cluster) -> tuple[Image, ...]:
    """Return a bundled stack's one image, or every known image if the user has chosen the image or the program."""
    try:
        workspace = stacks.cloud_workspace(cluster.stack)
        config = workspace.config() if workspace else None
    except InputError:  # a stack that is up works without its file
        return IMAGES
    image = kind_of(config).image(config) if isinstance(config, CloudConfig) else None
    return (image,) if image else IMAGES


def _lock_for(image: Image, environment: EnvironmentRequest, platform: str, report: Report) -> None:
    system = HostSystem(platform, image.glibc)

    def lock(variant: Variant, flags: list[str], report: Report) -> None:
        python = environment.choose_python(variant, lambda python: python == image.python)
        if not resolving.is_kept_exactly(environment, variant, python, system):
            resolving.resolve(environment, variant, python, system, flags, report)

    *preferred, default = environment.variants
    lock(default, [], report)
    for variant in preferred:
        try:
            lock(variant, [], ignore)
        except InputError:
            # Only the hosts can tell whether they get a preferred build. If they cannot, they use the default lock.
            if variant.torch_backend and not read_sources().no_index:
                with contextlib.suppress(InputError):
                    lock(variant, ["--torch-backend", variant.torch_backend], ignore)
