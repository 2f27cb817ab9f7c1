"""Reads what a plan needs to know about a job's model and data."""

import contextlib
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from podlaunch.deploy import bucket_cache
from podlaunch.deploy.links import Link
from podlaunch.errors import InputError, LaunchError, StoreError
from podlaunch.sizing import counting, data_size
from podlaunch.sizing.model_shape import ModelShape, UncountableError
from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch.sizing.workload import PROMPT_IF_UNKNOWN
from podlaunch_payload.train.data import rows
from podlaunch_payload.train.recipe import Recipe

# Trainer refuses to train weights that are stored in these formats. It trains only adapters on them.
_ADAPTER_ONLY_QUANTIZATIONS = ("bitsandbytes", "gptq", "awq")


class UntrainableError(InputError):
    """The model's config could be read, and shows that the job would fail."""


class JobInputs:
    """A job's model and data, which are read once however many stacks are asked about."""

    def __init__(self, recipe: Recipe, profile: str = "", links: Mapping[str, Link] = {}) -> None:
        self._recipe, self._profile = recipe, profile
        self.links = dict(links)  # each `run:NAME` of the job, by the name of its input

    @cached_property
    def files(self) -> ModelFiles:
        return ModelFiles(self._recipe, self._profile)

    @cached_property
    def model(self) -> ModelShape | UncountableError:
        """The model's shape, or why it has none. The error is returned and not raised, so that it is cached."""
        fields = self.files.config()
        brings_code = fields.get("auto_map") and self._recipe.trusts_code
        if (quantized := fields.get("quantization_config")) and not brings_code:
            self._check_trainable(quantized)
        self._check_takes_tokens(fields)
        try:
            self._check_countable(fields)
            return counting.shape_of(fields, self._recipe.config)
        except UncountableError as error:
            return error

    @cached_property
    def teacher_files(self) -> ModelFiles | None:
        return ModelFiles(self._recipe, self._profile, self._recipe.models()[-1]) if self._recipe.teacher else None

    @cached_property
    def teacher(self) -> ModelShape | UncountableError | None:
        """The teacher's shape, or why it has none. It is None if the job has no teacher."""
        if not self.teacher_files:
            return None
        fields = self.teacher_files.config()
        try:
            self._check_countable(fields)
            return counting.shape_of(fields)
        except UncountableError as error:
            return UncountableError(f"the teacher cannot be sized: {error}")

    def _check_countable(self, fields: dict[str, Any]) -> None:
        if fields.get("auto_map") and self._recipe.trusts_code:
            raise UncountableError("podlaunch cannot count a model that brings its own code")
        if fields.get("quantization_config"):
            raise UncountableError("podlaunch cannot size a model whose weights are stored quantized")

    def _check_takes_tokens(self, fields: dict[str, Any]) -> None:
        if self._recipe.special_tokens and (fields.get("text_config") or fields).get("hidden_size_per_layer_input"):
            raise UntrainableError(
                f"train.special_tokens: {self._recipe.model} has a second embedding for its layers, which podlaunch "
                "cannot lengthen. Remove the tokens, or use another model."
            )

    def _check_trainable(self, quantized: object) -> None:
        method = quantized.get("quant_method", "bitsandbytes") if isinstance(quantized, dict) else None
        if self._recipe.method == "qlora" and method not in (None, "bitsandbytes"):
            raise UntrainableError(
                f"train.method: the weights of {self._recipe.model} are stored quantized with {method!s:.40}, and "
                "QLoRA cannot quantize them again. Set `method: lora`, or name a model that is not quantized."
            )
        if self._recipe.method == "full" and method in _ADAPTER_ONLY_QUANTIZATIONS:
            raise UntrainableError(
                f"train.method: the weights of {self._recipe.model} are stored quantized with {method}, and Trainer "
                "trains only an adapter on those. Set `method: lora`, or name the model that they were made from."
            )

    @cached_property
    def share_with_embeddings(self) -> float:
        """The share of the model's shards that hold its embedding or its head. Without an index it has one shard."""
        if isinstance(self.model, ModelShape) and (index := self.files.find("model.safetensors.index.json")):
            tables = [weight.module for weight in self.model.weights if weight.kind in ("embedding", "head")]
            endings = tuple(f"{module.rpartition('.')[2]}.weight" for module in tables)
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
                shards = json.loads(index.read_bytes())["weight_map"]
                holding = {shard for name, shard in shards.items() if name.endswith(endings)}
                return len(holding) / len(set(shards.values()))
        return 1

    @cached_property
    def stored_parameters(self) -> int | None:
        return None if self._recipe.config else self.files.stored_parameters()

    @cached_property
    def data(self) -> data_size.DataSize:
        """The data's size. Remote data that cannot be read gives only a note, since the hosts may be able to."""
        try:
            return data_size.survey(self._recipe, self.files, self._profile)
        except bucket_cache.TooLargeError as error:
            reason = f"{error} is too large to be read for a plan"
        except (InputError, StoreError, LaunchError, ConnectionError):
            remote = [data.path for data in self._recipe.mixture if not rows.is_local(data.path)]
            if not remote:
                raise
            for source in self._recipe.training_sources():  # the fault may be in a mixture's local source
                if rows.is_local(source.location):
                    rows.check(source)
            reason = f"{' or '.join(remote)} cannot be read from here (`launch data` says why)"
        if self._recipe.objective_entry.rows_have_answers:
            return data_size.DataSize(note=f"{reason}, so every row is taken to be max_length long")
        length = self._recipe.length_limit or PROMPT_IF_UNKNOWN
        return data_size.DataSize(note=f"{reason}, so every prompt is taken to have {length:,} tokens")
