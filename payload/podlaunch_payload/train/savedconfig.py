"""Keeps a saved model's configuration as its base's where it can, and says where it differs. Needs no torch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from podlaunch_payload.train import architecture
from podlaunch_payload.train.recipe import Recipe

_OF_THE_TOKENIZER = ("bos_token", "eos_token", "pad_token", "padding_side", "chat_template")
_BOOKKEEPING = ("transformers_version", "architectures")


class Base:
    """The base model's settings. Make it before anything changes the tokenizer."""

    def __init__(self, recipe: Recipe, tokenizer: Any) -> None:
        self._config = architecture.config_of(recipe)
        try:
            generation = transformers.GenerationConfig.from_pretrained(recipe.model, revision=recipe.revision)
        except OSError:  # not every model has the file
            generation = transformers.GenerationConfig.from_model_config(self._config)
        self._for_generating = _settings_for_generating(generation, tokenizer)
        self._args = recipe.args

    @contextlib.contextmanager
    def for_saving(self, config: Any) -> Iterator[None]:
        """Trainer turns `use_cache` off in the model's config. Saved so, the model would generate slowly elsewhere."""
        in_training = vars(config).pop("use_cache", None)
        if (kept := self._args.get("use_cache", getattr(self._like(config), "use_cache", None))) is not None:
            config.use_cache = kept
        try:
            yield
        finally:
            if in_training is not None:
                config.use_cache = in_training

    def differences(self, config: Any | None, generation: Any, tokenizer: Any) -> list[str]:
        """Returns a line for each setting that is saved with another value. An adapter has no config of its own."""
        base, saved = dict(self._for_generating), _settings_for_generating(generation, tokenizer)
        if config is not None:
            base |= _flattened(self._like(config).to_dict(), "config.json's ")
            saved |= _flattened(config.to_dict(), "config.json's ")
        lines = []
        for name, value in saved.items():
            if value != (before := base.get(name)):
                change = "is not the base model's" if "chat_template" in name else f"is {value}, and was {before}"
                lines.append(f"note: in the saved model, {name} {change}")
        return lines

    def _like(self, config: Any) -> Any:
        """Of some multimodal models only the text part is loaded, with its own config."""
        return self._config if self._config.model_type == config.model_type else self._config.get_text_config()


def _settings_for_generating(generation: Any, tokenizer: Any) -> dict[str, Any]:
    return {
        **dict(_flattened(generation.to_dict(), "generation_config.json's ")),
        **{f"the tokenizer's {name}": getattr(tokenizer, name) for name in _OF_THE_TOKENIZER},
    }


def _flattened(settings: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if str(name).startswith("_") or name in _BOOKKEEPING:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
