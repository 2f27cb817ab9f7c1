"""Chooses between torch and Keras for work on a saved model, by what the environment has."""

import importlib
import importlib.util
from types import ModuleType

from podlaunch_payload.train import importing


def is_keras() -> bool:
    """Return whether the environment has keras-hub instead of peft."""
    return not importlib.util.find_spec("peft") and bool(importlib.util.find_spec("keras_hub"))


def import_module(name: str) -> ModuleType:
    """Import a module of this package, or the module of the same name in `train.keras` if Keras is used."""
    with importing.without_garbage_collection():
        return importlib.import_module(f"podlaunch_payload.train.{'keras' if is_keras() else 'tasks'}.{name}")
