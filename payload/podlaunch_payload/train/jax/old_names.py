"""Gives JAX back a function that it has removed, for the `easylm` environments."""

from types import ModuleType


def restore_tree_map(jax: ModuleType) -> None:
    """Define `jax.tree_map`, which EasyLM calls when it evaluates. JAX 0.6 left only its new name."""
    vars(jax).setdefault("tree_map", jax.tree_util.tree_map)
