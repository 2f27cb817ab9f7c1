"""Keeps a saved model's settings equal to its base model's where possible, and reports the differences.

It does not import torch, because the Keras trainer uses it too.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from podlaunch_payload.train import architecture
from podlaunch_payload.train.recipe import Recipe

_TOKENIZER_SETTINGS = ("bos_token", "eos_token", "pad_token", "padding_side", "chat_template")
_NOT_COMPARED = ("transformers_version", "architectures")


class Base:
    """The base model's settings. Create it before anything changes the tokenizer."""

    def __init__(self, recipe: Recipe, tokenizer: Any) -> None:
        self._config = architecture.config_of(recipe)
        try:
            generation = transformers.GenerationConfig.from_pretrained(recipe.model, revision=recipe.revision)
        except OSError:  # not every model has the file
            generation = transformers.GenerationConfig.from_model_config(self._config)
        self._generation_settings = _generation_settings_of(generation, tokenizer)
        self._args = recipe.args

    @contextlib.contextmanager
    def for_saving(self, config: Any) -> Iterator[None]:
        """Set `use_cache` to the job's or the base model's value while the model is saved.

        Trainer turns it off in the model's config. A model that was saved that way would generate slowly.
        """
        in_training = vars(config).pop("use_cache", None)
        to_save = self._args.get("use_cache", getattr(self._base_config_for(config), "use_cache", None))
        if to_save is not None:
            config.use_cache = to_save
        try:
            yield
        finally:
            if in_training is not None:
                config.use_cache = in_training

    def differences(self, config: Any | None, generation: Any, tokenizer: Any) -> list[str]:
        """Return a line for each setting that differs from the base model's. `config` is None for an adapter."""
        base, saved = dict(self._generation_settings), _generation_settings_of(generation, tokenizer)
        if config is not None:
            base |= _flattened(self._base_config_for(config).to_dict(), "config.json's ")
            saved |= _flattened(config.to_dict(), "config.json's ")
        lines = []
        for name, value in saved.items():
            before = base.get(name)
            if value != before:
                change = "is not the base model's" if "chat_template" in name else f"is {value}, and was {before}"
                lines.append(f"note: in the saved model, {name} {change}")
        return lines

    def _base_config_for(self, config: Any) -> Any:
        """Return the base config to compare with. Of some multimodal models, only the text part is loaded."""
        return self._config if self._config.model_type == config.model_type else self._config.get_text_config()


def _generation_settings_of(generation: Any, tokenizer: Any) -> dict[str, Any]:
    return {
        **dict(_flattened(generation.to_dict(), "generation_config.json's ")),
        **{f"the tokenizer's {name}": getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS},
    }


def _flattened(settings: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if str(name).startswith("_") or name in _NOT_COMPARED:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
