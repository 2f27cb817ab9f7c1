"""A model's small files, from a folder, a bucket or the Hub. No weights are fetched."""

import functools
import json
import re
from math import prod
from pathlib import Path
from typing import Any

from podlaunch.deploy import bucket_cache
from podlaunch.errors import InputError, UnreachableError
from podlaunch.progress import ignore
from podlaunch_payload import text
from podlaunch_payload.agent import modelcheck
from podlaunch_payload.train import retrying
from podlaunch_payload.train.recipe import NamedModel, Recipe, is_local

_TUNING_SUFFIX = r"-(instruct|it|pt)$"


class ModelFiles:
    """Fetches the config and tokenizer files of the recipe's base model, or of another model that it names.

    `note` is set if bundled dimensions replace the config.
    """

    def __init__(self, recipe: Recipe, profile: str, named: NamedModel | None = None) -> None:
        named = named or recipe.models()[0]
        self._model, self._revision = bucket_cache.of_model(named.location, profile, ignore), named.revision
        self._key, self._naming_errors = named.key, named.naming_errors
        self._is_unavailable = False
        self.note = ""

    def config(self) -> dict[str, Any]:
        """Return the fields of config.json. For a gated model of a bundled recipe, this works without a Hub token."""
        try:
            with self._naming_errors():
                return self._config()
        except (InputError, UnreachableError):
            self._is_unavailable = True
            bundled = _bundled_config(self._model)
            if bundled is None or self._revision:
                raise
            self.note = f"the config of {self._model} cannot be downloaded, so its published dimensions are used"
            return bundled

    def find(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, or None if it is missing or cannot be fetched."""
        try:
            return None if self._is_unavailable else self._fetch(name)
        except Exception:  # the Hub's client raises many kinds of error when it cannot connect
            return None

    def stored_parameters(self) -> int | None:
        """Count the parameters from the safetensors headers, for a model that cannot be counted from its config."""
        try:
            if is_local(self._model):
                return sum(map(_count_values, Path(self._model).glob("model*.safetensors"))) or None
            import huggingface_hub

            stored = huggingface_hub.model_info(self._model, revision=self._revision, timeout=10).safetensors
        except Exception:  # as in `find`, and a damaged header can raise anything too
            return None
        return stored.total if stored else None

    def _config(self) -> dict[str, Any]:
        try:
            path = self._fetch("config.json")
        except Exception as error:
            raise self._explain(error) from error
        try:
            fields = json.loads(text.read_small(path)) if path else None
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise InputError(f"{self._key}: {self._model} has no readable config.json. Name a transformers model.")
        return fields

    def _fetch(self, name: str) -> Path | None:
        if is_local(self._model):
            path = Path(self._model, name)
            return path if path.is_file() else None
        import huggingface_hub

        # Pinning the config's commit lets the cache answer for the other files without a request.
        commit = self._hub_config.parent.name
        cached = huggingface_hub.try_to_load_from_cache(self._model, name, revision=commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return self._download(name, commit)

    @functools.cached_property
    def _hub_config(self) -> Path:
        """The config at the branch's latest commit. Offline, the Hub's client returns the one that it last saw."""
        return self._download("config.json", self._revision)

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            return Path(huggingface_hub.hf_hub_download(self._model, name, revision=revision))

    def _explain(self, error: Exception) -> Exception:
        """Return the error to raise for a failed download: why the Hub refuses the model, or that it is down."""
        import huggingface_hub

        from podlaunch_payload.train.tasks import fetch

        try:
            if not retrying.is_unreachable(error):
                fetch.resolve(self._model, self._revision, huggingface_hub.get_token())
        except InputError as refusal:
            return refusal
        except Exception:  # report the download's error, and not this one
            pass
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        return UnreachableError(
            f"the config of {self._model} cannot be downloaded from the Hub: {reason}. Check the network, or set "
            f"{self._key} to a folder that holds its config.json."
        )


def _bundled_config(model: str) -> dict[str, Any] | None:
    """Return the config that podlaunch includes for this Hub id, if any. Like the Hub, this ignores case."""
    name = model.lower().replace("meta-llama/meta-llama-3.1-", "meta-llama/llama-3.1-")  # their names at release
    gated = json.loads(Path(__file__).with_name("gated.json").read_text())
    # A base model and its tuned version have the same dimensions.
    by_base = {re.sub(_TUNING_SUFFIX, "", hub_id.lower()): fields for hub_id, fields in gated.items()}
    return by_base.get(re.sub(_TUNING_SUFFIX, "", name))


def _count_values(file: Path) -> int:
    header, _ = modelcheck.read_header(file)
    return sum(prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
