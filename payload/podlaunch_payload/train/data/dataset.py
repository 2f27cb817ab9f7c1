"""Builds the training and evaluation sets from their tokenized sources."""

import array
import os
import random
from typing import Any

from podlaunch_payload.train.data import examples, rows, tokenized
from podlaunch_payload.train.recipe import Recipe


def build(recipe: Recipe, tokenizer: Any, max_length: int | None, seed: int) -> tuple[Any, Any | None]:
    """Return the training set and the evaluation set, if any. Every rank gets the same sets.

    Afterwards, the tokenizer has the chat template that the sets were made with.
    """

    def load(source: rows.Source) -> Any:
        found = tokenized.of(source, tokenizer, max_length, recipe.trainer_args)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            for warning in found.tally.warnings() + found.tally.unused.warnings():
                print(f"warning: {warning}", flush=True)
        return found.dataset()

    training = load(recipe.training_source())
    if source := recipe.evaluation_source():
        return training, load(source)
    if not isinstance(recipe.data.eval, float):
        return training, None
    held_count = examples.held_out(recipe.data.eval, len(training))
    order = array.array("q", range(len(training)))
    random.Random(seed).shuffle(order)
    return training.select(order[held_count:]), training.select(order[:held_count])
