"""A script that knows nothing of podlaunch. It keeps its two best steps with Orbax, and ends by loading the best."""

import os
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from kit import ATTEMPT, WORKER, pause, tell

SCORES = {1: 9, 2: 1, 4: 8, 6: 7, 8: 6, 10: 5}
mesh = jax.sharding.Mesh(jax.devices(), "all")


def spread(values, *axes):
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def whole(array):
    return jax.jit(lambda same: same, out_shardings=spread(np.ones(1)).sharding)(array).tolist()


def restore(step):
    items = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=ocp.args.JsonRestore())
    return manager.restore(step, args=items)


state = {"weights": spread(np.arange(1, 9, dtype="float32"), "all"), "bias": spread(np.ones(2, "float32")), "count": 0}
ranking = {"best_fn": lambda metrics: metrics["score"], "best_mode": "min"}
options = ocp.CheckpointManagerOptions(save_interval_steps=2, max_to_keep=2, **ranking)
manager = ocp.CheckpointManager(Path("saves").absolute(), options=options, metadata={"name": "stock"})
done = manager.latest_step() or 0
if done:
    restored = restore(done)
    state = restored.state
    assert restored.data == {"row": done}
metadata = manager.metadata()  # a plain dict in Orbax 0.11.0
tell(f"found-{ATTEMPT}-{WORKER}", [list(manager.all_steps()), getattr(metadata, "custom_metadata", metadata)])

for step in range(done + 1, 11):
    if (ATTEMPT, step) == (1, int(os.environ.get("HOLD", "0"))):
        manager.wait_until_finished()
        tell(f"held-{WORKER}", os.getpid())
        pause()
    state = {name: value * 2 + 1 for name, value in state.items()}
    items = ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave({"row": step}))
    manager.save(step, args=items, metrics={"score": SCORES.get(step, 9)})
manager.wait_until_finished()

kept = sorted(path.name for path in Path("saves").iterdir())
loaded = [restore(step).state for step in (manager.best_step(), manager.latest_step())]
tell(f"end-{WORKER}", [kept, *([whole(each["weights"]), whole(each["bias"]), each["count"]] for each in loaded)])
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path(os.environ["LAUNCH_OUTPUT_DIR"], "model"), {"weights": state["weights"]})
