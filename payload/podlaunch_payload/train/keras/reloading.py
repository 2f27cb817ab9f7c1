"""Loads a saved model or adapter afresh with keras-hub, to generate text where there is no torch."""

from collections.abc import Callable
from pathlib import Path

import keras_hub
import numpy as np
import transformers

from podlaunch_payload.train.keras import gemma, weights
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG, base_name_of
from podlaunch_payload.train.tasks import fetch, messages


def load_generator(request: messages.GenerateRequest) -> Callable[[list[int]], list[int]]:
    """Load the model, and return a function from a prompt's token ids to the ids that follow them."""
    base = folder = Path(request["model"])
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if is_adapter:
        base = fetch.folder_of(request["base"] or base_name_of(folder), request["revision"])
    with weights.Weights(base, folder if is_adapter else None) as stored:
        backbone = gemma.load(weights.config_of(base).get_text_config(), stored, "float32")
    model = keras_hub.models.Gemma3CausalLM(preprocessor=None, backbone=backbone)
    model.compile(sampler="greedy")
    stops = np.atleast_1d(transformers.GenerationConfig.from_pretrained(folder).eos_token_id).tolist()

    def generate(prompt: list[int]) -> list[int]:
        ids = np.array([prompt + [0] * request["max_new_tokens"]], np.int32)
        # The model's own `generate` fails on a prompt that has no images.
        inputs = {"token_ids": ids, "padding_mask": np.indices(ids.shape)[1] < len(prompt)}
        generated = model.make_generate_function()(inputs, stop_token_ids=stops)
        return list(generated["token_ids"][0][generated["padding_mask"][0]][len(prompt) :].tolist())

    return generate
