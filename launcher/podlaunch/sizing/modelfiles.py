"""A model's small files, from a folder, a bucket or the Hub. No weights are fetched."""

import functools
import json
import re
import struct
from math import prod
from pathlib import Path
from typing import Any

from podlaunch.deploy import bucket_cache
from podlaunch.errors import InputError, UnreachableError
from podlaunch.progress import ignore
from podlaunch_payload import text
from podlaunch_payload.train import retrying
from podlaunch_payload.train.recipe import Recipe, is_local

_LONGEST_HEADER = 100_000_000
_TUNING = r"-(instruct|it|pt)$"


class ModelFiles:
    def __init__(self, recipe: Recipe, profile: str) -> None:
        self._model, self._revision = bucket_cache.of_model(recipe.model, profile, ignore), recipe.revision
        self._is_refused = False
        self.note = ""

    def config(self) -> dict[str, Any]:
        """The bundled recipes' models are gated, so their dimensions are at hand for those who have no token yet."""
        try:
            return self._config()
        except (InputError, UnreachableError):
            self._is_refused = True
            known = _bundled_config(self._model)
            if known is None or self._revision:
                raise
            self.note = f"the Hub does not hand over {self._model}, so its published dimensions are used"
            return known

    def find(self, name: str) -> Path | None:
        try:
            return None if self._is_refused else self._fetch(name)
        except Exception:  # the Hub's client has no one error for being out of reach
            return None

    def stored_parameters(self) -> int | None:
        """By the headers of its safetensors files, for an architecture that cannot be counted from its config."""
        try:
            if is_local(self._model):
                return sum(map(_values_in, Path(self._model).glob("model*.safetensors"))) or None
            import huggingface_hub

            stored = huggingface_hub.model_info(self._model, revision=self._revision, timeout=10).safetensors
        except Exception:  # as above; and a header may be anything
            return None
        return stored.total if stored else None

    def _config(self) -> dict[str, Any]:
        try:
            path = self._fetch("config.json")
        except Exception as error:
            raise self._explained(error) from error
        try:
            fields = json.loads(text.read_small(path)) if path else None
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise InputError(f"train.model: {self._model} has no readable config.json. Name a transformers model.")
        return fields

    def _fetch(self, name: str) -> Path | None:
        if is_local(self._model):
            return path if (path := Path(self._model, name)).is_file() else None
        import huggingface_hub

        commit = self._hub_config.parent.name
        cached = huggingface_hub.try_to_load_from_cache(self._model, name, revision=commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return self._download(name, commit)

    @functools.cached_property
    def _hub_config(self) -> Path:
        """The config at the branch's latest commit. Without the Hub, the client gives the one that it last saw."""
        return self._download("config.json", self._revision)

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            return Path(huggingface_hub.hf_hub_download(self._model, name, revision=revision))

    def _explained(self, error: Exception) -> Exception:
        import huggingface_hub

        from podlaunch_payload.train.tasks import fetch

        try:
            if not retrying.is_unreachable(error):
                fetch.resolve(self._model, self._revision, huggingface_hub.get_token())
        except InputError as refusal:
            return refusal
        except Exception:  # the first error is the one to tell
            pass
        said = str(error).strip().partition("\n")[0].rstrip(".")
        return UnreachableError(
            f"the Hub does not give the config of {self._model}: {said}. Check the network, or set train.model to a "
            "folder that holds its config.json."
        )


def _bundled_config(model: str) -> dict[str, Any] | None:
    """Returns the dimensions that come with podlaunch for a name on the Hub, which ignores case."""
    name = model.lower().replace("meta-llama/meta-llama-3.1-", "meta-llama/llama-3.1-")  # their names at release
    known = json.loads(Path(__file__).with_name("gated.json").read_text())
    # A base model and its tuned version have the same dimensions.
    by_base = {re.sub(_TUNING, "", each.lower()): fields for each, fields in known.items()}
    return by_base.get(re.sub(_TUNING, "", name))


def _values_in(file: Path) -> int:
    with file.open("rb") as opened:
        (length,) = struct.unpack("<Q", opened.read(8))
        header = json.loads(opened.read(min(length, _LONGEST_HEADER)))
    return sum(prod(about["shape"]) for name, about in header.items() if name != "__metadata__")
