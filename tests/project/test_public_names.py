"""What programs written against a release use by name, and so can never move."""

import ast
import importlib
import importlib.util
from pathlib import Path

import click
import pytest

from podlaunch import api
from podlaunch.cli import main

RELEASED = Path(__file__).parent / "released-names.txt"
USED_BY_PROJECTS = [
    "podlaunch.cli.interpreter:main",
    "podlaunch.spec.stackconfig:Ec2Config",
    "podlaunch.spec.stackconfig:LocalConfig",
    "podlaunch.spec.stackconfig:TpuConfig",
    "podlaunch_payload.agent.request:must_save",
    "podlaunch_payload.train.jax.checkpoints:restore",
    "podlaunch_payload.train.jax.checkpoints:save",
    "podlaunch_payload.train.jax.metrics:log",
    "podlaunch_stacks.ec2:Ec2Hosts",
    "podlaunch_stacks.local:LocalHosts",
    "podlaunch_stacks.program:export_cluster",
    "podlaunch_stacks.tpu:TpuSlice",
]
NAMED_IN_STACK_STATE = [
    "podlaunch_stacks.bucket:BucketProvider",
    "podlaunch_stacks.dynamic:Provider",
    "podlaunch_stacks.local:ServersProvider",
    "podlaunch_stacks.remembered:MembersProvider",
    "podlaunch_stacks.remembered:PinProvider",
    "podlaunch_stacks.tpu_access:AccountWaitProvider",
    "podlaunch_stacks.tpu_queue:NodeProvider",
    "podlaunch_stacks.tpu_queue:RequestProvider",
]
# A new launcher calls these in the payload of an attempt that an earlier release started.
ENTRY_POINTS = [
    "agent.__main__",
    "agent.rank",
    "agent.uploader",
    "agent.fetching",
    "train.__main__",
    "train.arguments",
    "train.xla.start",
    "train.xla.spawner",
    "train.jax.start",
    "train.tasks.collective",
    "train.tasks.export",
    "train.tasks.fetch",
    "train.tasks.generate",
    "train.tasks.miniature",
    "train.tasks.ops",
    "train.tasks.resharding",
    "writable_environment",
]


def source_of(module):
    """Find the file without importing it, since some modules need torch, JAX or Pulumi's engine."""
    package, *parts = module.split(".")
    path = Path(importlib.util.find_spec(package).origin).parent.joinpath(*parts)
    return path.with_suffix(".py").read_text()


def names_today():
    context = click.Context(main.launch)
    for command in main.COMMANDS:
        for parameter in main.launch.get_command(context, command).params:
            yield from (f"launch {command} {flag}" for flag in parameter.opts if flag.startswith("-"))
    yield from (f"api.{name}" for name in api.__all__)


def test_every_released_flag_and_function_is_still_there():
    assert not set(RELEASED.read_text().splitlines()) - set(names_today())


@pytest.mark.parametrize("place", USED_BY_PROJECTS + NAMED_IN_STACK_STATE)
def test_a_name_that_others_rely_on_has_not_moved(place):
    module, name = place.split(":")
    assert name in [getattr(node, "name", None) for node in ast.parse(source_of(module)).body]


@pytest.mark.parametrize("module", ENTRY_POINTS)
def test_an_entry_point_of_the_payload_has_not_moved(module):
    assert "__main__" in module + source_of(f"podlaunch_payload.{module}")


def test_no_module_of_the_api_hides_a_public_name():
    assert not {path.stem for path in Path(api.__file__).parent.glob("*.py")} & set(api.__all__)


def test_each_public_exception_catches_what_it_always_has():
    errors = [api.InputError, api.LaunchError, api.PulumiMissingError, api.RefusedError, api.StoreError]
    errors += [api.UnreachableError, OSError]
    caught = {
        (parent.__name__, child.__name__)
        for parent in errors
        for child in errors
        if child is not parent and issubclass(child, parent)
    }
    assert caught == {
        ("InputError", "PulumiMissingError"),
        ("InputError", "RefusedError"),
        ("LaunchError", "UnreachableError"),
        ("OSError", "StoreError"),
        ("RefusedError", "PulumiMissingError"),
    }
