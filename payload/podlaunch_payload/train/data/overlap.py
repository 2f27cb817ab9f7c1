"""Finds evaluation rows that are also trained on. It compares 64-bit hashes, and so never holds the rows themselves."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from podlaunch_payload.train.data import rows
from podlaunch_payload.train.data.tokenized import Tokenized


class Part(NamedTuple):
    """Some rows of a source. `indices` is a numpy array of their numbers among the source's usable rows."""

    location: str
    source: Tokenized
    indices: Any
    is_held_out: bool = False


class _Hashed(NamedTuple):
    hashes: Any  # a numpy array
    place: Callable[[int], str]  # of the row at an index of `hashes`


def warnings(training: Sequence[Part], evaluation: Sequence[Part]) -> list[str]:
    """Return a warning for each part of the evaluation set that has rows with the same tokens as a training row."""
    if not evaluation:
        return []
    trained, found = [_of_part(part) for part in training], []
    for part in evaluation:
        kind = "rows held out of" if part.is_held_out else "evaluation rows of"
        found += _shared_rows(f"{kind} {part.location}", _of_part(part), trained)
    return found


def warnings_from_text(
    training: Sequence[rows.Source], evaluation: Sequence[rows.Source], holding_out: Sequence[rows.Source]
) -> list[str]:
    """Like `warnings`, but compare the rows' text, which needs no tokenizer.

    Which rows are held out depends on the tokenizer. So for the training sources in `holding_out`, this counts every
    row that has a copy.
    """
    import numpy

    if not training or not (evaluation or holding_out):
        return []
    trained, found = [_of_text(source) for source in training], []
    for source in evaluation:
        found += _shared_rows(f"evaluation rows of {source.location}", _of_text(source), trained)
    values, counts = numpy.unique(numpy.concatenate([own.hashes for own in trained]), return_counts=True)
    for source in holding_out:
        own = trained[training.index(source)]
        if len(copies := numpy.flatnonzero(numpy.isin(own.hashes, values[counts > 1]))):
            found.append(
                f"{len(copies):,} of {len(own.hashes):,} rows of {source.location} occur more than once in the "
                f"training data, so a held-out row may also be trained on (first at {own.place(int(copies[0]))}). "
                "Remove the copies; `launch data` counts the held-out rows that have one"
            )
    return found


def _shared_rows(what: str, evaluated: _Hashed, trained: Sequence[_Hashed]) -> list[str]:
    import numpy

    is_shared = numpy.zeros(len(evaluated.hashes), dtype=bool)
    for own in trained:
        # Sorting copies one source's hashes. numpy.isin would make several copies.
        ordered = numpy.sort(own.hashes)
        is_shared |= ordered.take(ordered.searchsorted(evaluated.hashes), mode="clip") == evaluated.hashes
    if not is_shared.any():
        return []
    first = int(is_shared.argmax())
    value = evaluated.hashes[first]
    copy = next(own.place(int((own.hashes == value).argmax())) for own in trained if value in own.hashes)
    return [
        f"{is_shared.sum():,} of {len(is_shared):,} {what} also occur in the training data, so evaluation "
        f"will look too good (first at {evaluated.place(first)}, which equals {copy}). Remove the copies"
    ]


def _of_part(part: Part) -> _Hashed:
    import numpy

    indices = numpy.sort(part.indices)
    hashes = numpy.fromiter(part.source.digests(), numpy.uint64, part.source.tally.usable_rows)[indices]
    return _Hashed(hashes, lambda index: part.source.place(int(indices[index])))


def _of_text(source: rows.Source) -> _Hashed:
    import numpy

    hashes = (hash(repr(source.objective.sequences(located.row))) for located in rows.read(source))
    return _Hashed(
        numpy.fromiter(hashes, numpy.int64), lambda index: next(itertools.islice(rows.read(source), index, None)).place
    )
