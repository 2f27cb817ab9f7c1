"""Builds the tokenized training and evaluation sets, as Arrow files that a host's ranks map into memory."""

import array
import atexit
import hashlib
import itertools
import json
import random
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.ipc

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.helper import locks
from podlaunch_payload.train.data import examples, rows
from podlaunch_payload.train.recipe import Recipe

_BATCH_TOKENS = 500_000


def build(recipe: Recipe, tokenizer: Any, max_length: int | None, seed: int) -> tuple[Any, Any | None]:
    """Return the training set and the evaluation set, if any. Every rank gets the same sets.

    Afterwards, the tokenizer has the chat template that the sets were made with.
    """
    data, args, folder = recipe.data, recipe.trainer_args, _folder()
    training = _tokenized(recipe.training_source(), tokenizer, max_length, args, folder)
    if source := recipe.evaluation_source():
        return training, _tokenized(source, tokenizer, max_length, args, folder)
    if not isinstance(data.eval, float):
        return training, None
    held_count = examples.held_out(data.eval, len(training))
    order = array.array("q", range(len(training)))
    random.Random(seed).shuffle(order)
    return training.select(order[held_count:]), training.select(order[:held_count])


def _folder() -> Path:
    """Return the folder for the Arrow files: the attempt's own, or a temporary one outside a run."""
    if attempt := own_attempt():
        attempt.rows.mkdir(exist_ok=True)
        return attempt.rows
    folder = Path(tempfile.mkdtemp(prefix="podlaunch-rows-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _tokenized(
    source: rows.Source, tokenizer: Any, max_length: int | None, args: Mapping[str, Any], folder: Path
) -> Any:
    """Return a source's rows as a data set. The first rank to arrive tokenizes them, and the others wait for it."""
    path = folder / f"{_digest(source, tokenizer.name_or_path, max_length, args)}.arrow"
    # This file marks the data set as complete, and passes on the chat template that tokenizing may have changed.
    done = path.with_suffix(".json")
    with locks.holding(path.with_suffix(".lock")):
        if not done.exists():
            tally = examples.Tally()
            _write(examples.stream(source, tokenizer, max_length, tally, args=args), path)
            for warning in tally.warnings() + tally.unused.warnings():
                print(f"warning: {warning}", flush=True)
            done.write_text(json.dumps({"chat_template": tokenizer.chat_template}))
        tokenizer.chat_template = json.loads(done.read_text())["chat_template"]
    return datasets.Dataset.from_file(str(path))


def _write(stream: Iterator[examples.Example], path: Path) -> None:
    usable = (example for example in stream if example.is_usable)
    first = next(usable)  # the stream raises InputError if no row is usable
    schema = pyarrow.schema({name: _column_type(value) for name, value in first.columns.items()})
    batch, size = [], 0
    with pyarrow.ipc.new_stream(str(path), schema) as writer:
        for example in itertools.chain([first], usable):
            batch.append(example.columns)
            size += example.length
            if size >= _BATCH_TOKENS:
                writer.write(pyarrow.RecordBatch.from_pylist(batch, schema))
                batch, size = [], 0
        if batch:
            writer.write(pyarrow.RecordBatch.from_pylist(batch, schema))


def _column_type(value: Any) -> Any:
    return pyarrow.list_(pyarrow.int32()) if isinstance(value, list) else pyarrow.scalar(value).type


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
