"""How a script's own loop numbers its saves, and the lock under which it records them."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.helper import locks
from podlaunch_payload.train.frameworks.loop import Loop


@pytest.fixture
def loop(tmp_path):
    return Loop(AttemptFolder(tmp_path))


def optimizer_of(parameter):
    return SimpleNamespace(param_groups=[{"params": [parameter]}])


def take_steps(loop, optimizer, count, **options):
    for _ in range(count):
        loop.count_step(optimizer, **options)


def test_saves_go_by_their_names_once_the_steps_are_no_longer_seen(loop):
    take_steps(loop, optimizer_of(object()), 3)
    assert [loop.step_of_save(Path(f"step_{step}")) for step in (100, 200, 300)] == [3, 200, 300]


def test_names_do_not_move_a_count_that_rises_by_itself(loop):
    optimizer, steps = optimizer_of(object()), []
    for batches in (8, 16):
        take_steps(loop, optimizer, 2)
        steps += [loop.step_of_save(Path(name)) for name in (f"step_{batches}", f"step_{batches}", "last", "last")]
    assert steps == [2] * 4 + [4] * 4


def test_a_probe_beside_a_prepared_model_makes_no_steps(loop):
    loop.note_prepared([weight := object()])
    take_steps(loop, optimizer_of(weight), 2, is_prepared=True)
    take_steps(loop, optimizer_of(object()), 50)
    take_steps(loop, optimizer_of(weight), 1)
    assert loop.step == 3


def test_a_child_that_inherits_a_lock_does_not_keep_it_after_the_block(tmp_path):
    with locks.holding(path := tmp_path / "lock"):
        inherited = [int(name) for name in os.listdir("/dev/fd") if is_open_on(int(name), path)]
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=inherited)
    with child:
        assert inherited and not locks.is_held(path)


def is_open_on(descriptor, path):
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:  # that of the listing itself
        return False
