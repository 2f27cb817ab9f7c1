"""Orbax on hosts that share no folder. Each writes its own shards, and together they are an ordinary checkpoint.

Every host calls these functions at the same point.
"""

import functools
import logging
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from podlaunch_payload.agent import hardlinks
from podlaunch_payload.agent.layout import CHECKPOINT_NAME, own_attempt
from podlaunch_payload.agent.request import must_save
from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import files
from podlaunch_payload.train.jax import STATE_FOLDER

__all__ = ["must_save", "restore", "save", "save_model"]

Tree = TypeVar("Tree")
# It holds times, and so differs from host to host.
_OF_ONE_HOST = "_CHECKPOINT_METADATA"
_KINDS = (int, float, bytes, np.number, np.ndarray, jax.Array, str)
_EXPECTED_WARNINGS = ("primary_host=None", "Skipping merge of OCDBT")


def save(step: int, state: Any, add_files: Callable[[Path], object] | None = None) -> None:
    """`state` is any tree of arrays and numbers. `add_files` may write more into this host's part of the checkpoint."""
    folder = own_attempt()
    draft = files.temporary_beside(folder.sealed_step(0)) if folder else Path(f"checkpoint-{int(step)}").absolute()
    _write(draft / STATE_FOLDER, state)
    if add_files:
        add_files(draft)
    if folder:
        hardlinks.publish_or_set_aside(folder, int(step), draft)


def restore(state: Tree) -> tuple[int, Tree]:
    """The step and the state to go on from. `state` gives the shapes and shardings, and is returned in a new run."""
    if not (given := os.environ.get("LAUNCH_RESUME_FROM")):
        return 0, state
    folder = Path(given).absolute()
    if not (name := CHECKPOINT_NAME.fullmatch(folder.name)) or not (folder / STATE_FOLDER).is_dir():
        raise InputError(
            f"{folder.name} was not written by checkpoints.save. Start over with `launch resume --step 0`."
        )
    shapes = jax.tree.map(_storable, state)
    wanted = ocp.args.PyTreeRestore(shapes, ocp.checkpoint_utils.construct_restore_args(shapes))
    return int(name[1]), jax.tree.map(_like, state, _checkpointer().restore(folder / STATE_FOLDER, args=wanted))


def save_model(parameters: Any) -> None:
    """It becomes `runs/NAME/model/`."""
    _write(Path(os.environ.get("LAUNCH_OUTPUT_DIR", "."), "model").absolute(), parameters)


def _write(folder: Path, tree: Any) -> None:
    _require_equal_local_values(tree)
    folder.parent.mkdir(parents=True, exist_ok=True)
    _checkpointer().save(folder, args=ocp.args.PyTreeSave(jax.tree.map(_storable, tree)), force=True)
    if jax.process_index():
        (folder / _OF_ONE_HOST).unlink(missing_ok=True)


def _require_equal_local_values(tree: Any) -> None:
    """What is not spread over the hosts is written by the first alone, and would come back as that host's."""
    digest = 0
    for leaf in jax.tree.leaves(tree) if jax.process_count() > 1 else ():
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            digest = zlib.crc32(np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf).tobytes(), digest)
    if len(set(multihost_utils.process_allgather(np.uint32(digest)).ravel().tolist())) > 1:
        raise InputError(
            "checkpoints.save: a value that is not spread over the hosts differs between them. Derive it from the step "
            "and jax.process_index(), or write it with `add_files`."
        )


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _storable(leaf: Any) -> Any:
    """Orbax refuses an array that lies on one host's devices alone, as an optimizer's count does at first."""
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    if not isinstance(leaf, jax.Array) or jax.process_count() == 1 or not leaf.is_fully_addressable:
        return leaf
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.sharding.PartitionSpec())
    return jax.device_put(jax.device_get(leaf), everywhere)


def _like(given: Any, stored: Any) -> Any:
    if isinstance(given, jax.Array) and given.is_fully_addressable and len(given.devices()) == 1:
        stored = jax.numpy.asarray(jax.device_get(stored))  # free to go with any other array, as it was
    return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(given)) if _is_key(given) else stored


@functools.cache
def _checkpointer() -> Any:
    """Every host makes its own folders. A file for each shard takes the place of an index that one host would merge."""
    logging.getLogger("absl").addFilter(_is_news)
    options, handlers = ocp.options.MultiprocessingOptions(primary_host=None), ocp.type_handlers
    arrays = handlers.ArrayHandler(primary_host=None, use_replica_parallel=False)
    registry = handlers.create_type_handler_registry(
        *((kind, arrays if kind is jax.Array else handlers.get_type_handler(kind)) for kind in _KINDS)
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, multiprocessing_options=options, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in str(record.msg) for words in _EXPECTED_WARNINGS)
