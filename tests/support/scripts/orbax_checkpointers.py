"""Saves with each of Orbax's checkpointers, and restores each save: at once in attempt 1, and again after a resume."""

import os
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax.training import checkpoints as flax_checkpoints
from kit import ATTEMPT, SIGNALS, WORKER, tell

IS_PINNED = ocp.__version__.startswith("0.12")
mesh = jax.sharding.Mesh(jax.devices(), "all")
split, everywhere = (jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["all"], []))
folder = Path("saves").absolute()
standard, tree = ocp.StandardCheckpointer(), ocp.PyTreeCheckpointer()
background = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
found = {}
# Each host's half is larger than the blocks in which hosts exchange files.
bits = np.random.default_rng(0).integers(2**32, size=9_000_000, dtype="uint32")
noise = jax.make_array_from_callback(bits.shape, split, bits.__getitem__)


def state(first):
    values = np.arange(first, first + 1024, dtype="float32")
    return {"weights": jax.make_array_from_callback(values.shape, split, values.__getitem__), "count": first}


def note(name, restored):
    ends = jax.jit(lambda weights: weights[::1023], out_shardings=everywhere)(restored["weights"])
    found[name] = [*ends.tolist(), int(restored["count"])]


def save_all():
    # Flax deletes all but the previous save, and only on the first host.
    for step in (5, 10, 20):
        standard.save(folder / f"step_{step}" / "params", state(step))
        background.save(folder / f"step_{step}" / "moments", state(step + 1))
        tree.save(folder / "best", state(step + 2), force=True)
        flax_checkpoints.save_checkpoint_multiprocess(folder / "flax", state(step + 3), step, keep=1)
        if IS_PINNED:
            ocp.v1.save_checkpointables(folder / f"step_{step}" / "v1", {"state": state(step + 4)})
    standard.save(folder / "step_20" / "noise", {"values": noise})
    tree.save(SIGNALS / "shared", state(30))
    standard.wait_until_finished()
    background.wait_until_finished()


if ATTEMPT == 1:
    save_all()
like = state(0)
shardings = ocp.checkpoint_utils.construct_restore_args(like)
found["described"] = sorted(tree.metadata(folder / "best").item_metadata) if IS_PINNED else ["count", "weights"]
found["flax's"] = sorted(os.listdir(folder / "flax"))
restored = standard.restore(
    folder / "step_20" / "noise", {"values": jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=everywhere)}
)
assert np.array_equal(restored["values"].addressable_data(0), bits)
note("params", standard.restore(folder / "step_20" / "params", like))
note("moments", background.restore(folder / "step_20" / "moments", like, restore_args=shardings))
note("best", tree.restore(folder / "best", like, restore_args=shardings))
note("flax", flax_checkpoints.restore_checkpoint(folder / "flax", like))
note("shared", tree.restore(SIGNALS / "shared", like, restore_args=shardings))
if IS_PINNED:
    note("v1", ocp.v1.load_checkpointables(folder / "step_20" / "v1", {"state": like})["state"])
tell(f"found-{ATTEMPT}-{WORKER}", found)
