"""Builds the tokenized training and evaluation sets, as files that the ranks of a host map into memory."""

import array
import atexit
import hashlib
import json
import random
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.ipc

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.helper import locks
from podlaunch_payload.train.data import examples, rows, tokens
from podlaunch_payload.train.data.datasource import Data

_SCHEMA = pyarrow.schema(dict.fromkeys(("input_ids", "labels"), pyarrow.list_(pyarrow.int32())))
_BATCH_TOKENS = 500_000


def build(
    data: Data, tokenizer: Any, max_length: int | None, seed: int, loss: tokens.Loss | None = None
) -> tuple[Any, Any | None]:
    """Every rank gets the same sets. The tokenizer is left with the chat template that they were made with."""
    folder = _folder()
    training = _tokenized(data.training(), tokenizer, max_length, loss, folder)
    if source := data.evaluation():
        return training, _tokenized(source, tokenizer, max_length, loss, folder)
    if not isinstance(data.eval, float):
        return training, None
    held = examples.held_out(data.eval, len(training))
    order = array.array("q", range(len(training)))
    random.Random(seed).shuffle(order)
    return training.select(order[held:]), training.select(order[:held])


def _folder() -> Path:
    if attempt := own_attempt():
        attempt.rows.mkdir(exist_ok=True)
        return attempt.rows
    folder = Path(tempfile.mkdtemp(prefix="podlaunch-rows-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _tokenized(
    source: rows.Source, tokenizer: Any, max_length: int | None, loss: tokens.Loss | None, folder: Path
) -> Any:
    """The first rank to come does the work, and the others wait for it."""
    path = folder / f"{_digest(source, tokenizer.name_or_path, max_length, loss)}.arrow"
    done = path.with_suffix(".json")
    with locks.holding(path.with_suffix(".lock")):
        if not done.exists():
            tally = examples.Tally()
            _write(examples.stream(source, tokenizer, max_length, tally, loss=loss), path)
            for warning in tally.warnings() + tally.unused.warnings():
                print(f"warning: {warning}", flush=True)
            done.write_text(json.dumps({"chat_template": tokenizer.chat_template}))
        tokenizer.chat_template = json.loads(done.read_text())["chat_template"]
    return datasets.Dataset.from_file(str(path))


def _write(source: Iterable[examples.Example], path: Path) -> None:
    batch, size = [], 0
    with pyarrow.ipc.new_stream(str(path), _SCHEMA) as writer:
        for example in source:
            if example.trained:
                batch.append({"input_ids": example.input_ids, "labels": example.labels})
                size += len(example.input_ids)
            if size >= _BATCH_TOKENS:
                writer.write(pyarrow.RecordBatch.from_pylist(batch, _SCHEMA))
                batch, size = [], 0
        if batch:
            writer.write(pyarrow.RecordBatch.from_pylist(batch, _SCHEMA))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
