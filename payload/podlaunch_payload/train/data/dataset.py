"""Builds the training and evaluation sets from their tokenized sources."""

import array
import functools
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from podlaunch_payload.train.data import mixture, overlap, rows, tokenized
from podlaunch_payload.train.data.overlap import Part
from podlaunch_payload.train.data.tokenized import Tokenized
from podlaunch_payload.train.data.unused import Unused
from podlaunch_payload.train.recipe import Recipe


@dataclass(frozen=True)
class Sets:
    """Which rows are trained on and which are evaluated. `launch data` describes the very sets that training gets.

    `training` and `drawn` have an entry for each source: its rows that are not held out, and how many rows an epoch
    draws from those.
    """

    training: list[Part]
    drawn: list[int]
    evaluation: list[Part]
    objective_warnings: list[str]

    @property
    def sources(self) -> list[Tokenized]:
        """Everything that was read, for training or for evaluation."""
        return [part.source for part in (*self.training, *self.evaluation) if not part.is_held_out]

    def unused(self) -> Unused:
        return mixture.unused_by_all(source.tally.unused for source in self.sources)

    def warnings(self) -> list[str]:
        """Return the warnings from reading, tokenizing, mixing and comparing the rows."""
        locations, sizes = [part.location for part in self.training], [len(part.indices) for part in self.training]
        return [
            *(warning for source in self.sources for warning in source.tally.warnings()),
            *self.unused().warnings(),
            *mixture.repeat_warnings(locations, sizes, self.drawn),
            *self.objective_warnings,
            *overlap.warnings(self.training, self.evaluation),
        ]


def build(recipe: Recipe, tokenizer: Any, max_length: int | None, seed: int) -> tuple[Any, Any | None]:
    """Return the training set and the evaluation set, if any. Every rank gets the same sets.

    Afterwards, the tokenizer has the chat template that the sets were made with.
    """
    load = functools.partial(tokenized.of, tokenizer=tokenizer, max_length=max_length, args=recipe.trainer_args)
    sets = divide(recipe, load, seed)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for warning in sets.warnings():
            print(f"warning: {warning}", flush=True)
    if len(sets.training) == 1:
        training = _joined(sets.training)
    else:
        training = _joined(sets.training, _draw([len(part.indices) for part in sets.training], sets.drawn, seed))
    return training, _joined(sets.evaluation) if sets.evaluation else None


def divide(recipe: Recipe, load: Callable[[rows.Source], Tokenized], seed: int) -> Sets:
    """Tokenize each of the recipe's sources with `load`, and hold out its evaluation rows.

    Rows are held out before any is repeated, so a held-out row is never drawn.
    """
    import numpy

    training, evaluation = [], []
    for data, source in zip(recipe.mixture, recipe.training_sources(), strict=True):
        found = load(source)
        total = found.tally.usable_rows
        order = array.array("q", range(total))
        if held := data.held_out_of_usable(total):
            random.Random(seed).shuffle(order)  # stored runs depend on this very shuffle
            evaluation.append(Part(data.path, found, numpy.asarray(order[:held]), is_held_out=True))
        training.append(Part(data.path, found, numpy.asarray(order)[held:]))
    for source in recipe.evaluation_sources():
        found = load(source)
        name = f"{source.location} ({source.split})" if source.also_read else source.location
        evaluation.append(Part(name, found, numpy.arange(found.tally.usable_rows)))
    drawn = recipe.rows_drawn([len(part.indices) for part in training])
    counts = mixture.sequences_drawn([part.source.tally for part in training], drawn)
    return Sets(training, drawn, evaluation, recipe.objective_entry.data_warnings(counts, recipe.trainer_args))


def _draw(sizes: Sequence[int], counts: Sequence[int], seed: int) -> Any:
    """Return an epoch's rows, as indices into the sources' rows put one after another.

    A source's rows are drawn equally often, give or take one. The whole is shuffled here, because some trainers read
    or pack rows in their order.
    """
    import numpy

    # numpy promises that RandomState, unlike Generator, gives the same numbers in every version.
    generator, starts = numpy.random.RandomState(seed), numpy.cumsum([0, *sizes[:-1]])
    drawn = numpy.concatenate(
        [
            numpy.resize(generator.permutation(size) + start, count)
            for size, count, start in zip(sizes, counts, starts, strict=True)
        ]
    )
    generator.shuffle(drawn)
    return drawn


def _joined(parts: Sequence[Part], order: Any = None) -> Any:
    """Return the parts' rows as one data set, or those at the indices `order`. The rows stay in their files."""
    import datasets
    import numpy

    wholes = [part.source.dataset() for part in parts]
    starts = numpy.cumsum([0, *map(len, wholes[:-1])])
    indices = numpy.concatenate([part.indices + start for part, start in zip(parts, starts, strict=True)])
    joined = wholes[0] if len(wholes) == 1 else datasets.concatenate_datasets(wholes)
    if order is None and len(indices) == len(joined):  # nothing is held out
        return joined
    return joined.select(indices if order is None else indices[order])
