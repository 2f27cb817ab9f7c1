"""What podlaunch reads from the names in a JAX library's save, and what the lock says about Orbax."""

from pathlib import Path

import pytest

from podlaunch.checkpoints.layouts import layout_of
from podlaunch.deploy import guarantees, locks
from podlaunch_payload.train.jax import save_names


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("saves/100", 100),
        ("saves/checkpoint_100", 100),
        ("saves/gemma3_step=100_loss_2", 100),
        ("saves/step-100/layer_2", 100),
        ("saves/0100/params", 100),
        ("saves/run-100", 100),
        ("saves/gemma3", None),
        ("attempt-2/code/best", None),
        ("exp_7/latest", None),
    ],
)
def test_the_step_is_read_from_a_saves_path(path, step):
    assert save_names.step_in(Path(path)) == step


@pytest.mark.parametrize("ending", [".orbax-checkpoint-tmp", ".orbax-checkpoint-tmp-12"])
def test_only_the_finished_save_loses_its_temporary_names(tmp_path, ending):
    for step in (1, 10):
        (tmp_path / f"{step}{ending}/state{ending}/weights").mkdir(parents=True)
    save_names.drop_temporary_names(tmp_path / "1")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", f"10{ending}"]
    assert (tmp_path / "1/state/weights").is_dir()


def test_an_arrays_description_is_told_from_its_shards():
    descriptions = ["_METADATA", "data/0", "state/a/.zarray", "state/b/zarr.json"]
    assert save_names.without_shards([*descriptions, "state/a/0.1", "state/b/c/0/1"]) == descriptions


@pytest.mark.parametrize("name", ["saves/6/state/_METADATA", "state/_METADATA", "run-6/tensorstore_index.json"])
def test_a_save_of_orbax_or_easydel_fits_any_number_of_hosts(name):
    assert not layout_of([name]).obstacle


def test_the_lock_names_the_release_of_orbax_that_several_hosts_need():
    def warnings(version):
        return guarantees.of_script(guarantees.Packages(locks.parse(f"orbax-checkpoint=={version}"))).warnings

    [warning] = warnings("0.5.3")
    assert "Orbax 0.5.3" in warning and "orbax-checkpoint>=0.11.0" in warning
    assert not warnings("0.11.0")
