"""Builds the training and evaluation sets from their tokenized sources."""

import array
import os
import random
from collections.abc import Sequence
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

    training, evaluation = [], []
    for data, source in zip(recipe.mixture, recipe.training_sources(), strict=True):
        whole = load(source)
        if isinstance(data.eval, float):
            held_count = examples.held_out(data.eval, len(whole))
            order = array.array("q", range(len(whole)))
            random.Random(seed).shuffle(order)
            evaluation.append(whole.select(order[:held_count]))
            whole = whole.select(order[held_count:])
        training.append(whole)
    evaluation += map(load, recipe.evaluation_sources())
    drawn = _joined(training)
    if len(training) > 1:
        sizes = list(map(len, training))
        drawn = drawn.select(_draw(sizes, recipe.rows_drawn(sizes), seed))
    return drawn, _joined(evaluation) if evaluation else None


def _joined(parts: list[Any]) -> Any:
    import datasets

    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def _draw(sizes: Sequence[int], counts: Sequence[int], seed: int) -> Any:
    import numpy

    generator, parts, start = numpy.random.RandomState(seed), [], 0
    for size, count in zip(sizes, counts, strict=True):
        parts.append(numpy.resize(generator.permutation(size), count) + start)
        start += size
    return generator.permutation(numpy.concatenate(parts))
