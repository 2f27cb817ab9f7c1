"""Batches of one shape, so that XLA compiles a step once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl

from podlaunch_payload.helper import locks
from podlaunch_payload.train.data.tokens import IGNORED


def packed(rows: Any, length: int, strategy: str, name: str) -> Any:
    """Return the rows packed to `length` tokens. The first rank of a host packs them, and the others read its file."""
    path = Path(rows.cache_files[0]["filename"]).with_name(f"packed-{name}.arrow")
    with locks.holding(path.with_suffix(".lock")):
        return trl.pack_dataset(rows, length, strategy, {"cache_file_name": str(path)})


@dataclass(frozen=True)
class Collator:
    """Pads or cuts examples into a batch of exactly `rows` by `length` tokens.

    Padding follows the text and has no loss, so it needs no mask. In a packed row, each example's positions start at 0,
    which keeps the examples from attending to each other.
    """

    rows: int
    length: int
    pad_id: int
    keeps_end: bool

    def __call__(self, examples: list[dict[str, list[int]]]) -> dict[str, Any]:
        ids = torch.full((self.rows, self.length), self.pad_id)
        labels = torch.full_like(ids, IGNORED)
        positions = torch.arange(self.length).repeat(self.rows, 1)
        kept = slice(-self.length, None) if self.keeps_end else slice(self.length)
        for row, example in enumerate(examples):
            size = min(self.length, len(example["input_ids"]))
            ids[row, :size] = torch.tensor(example["input_ids"][kept])
            labels[row, :size] = torch.tensor(example["labels"][kept])
            start = 0
            for part in example.get("seq_lengths", [])[:-1]:
                start += part
                positions[row, start:] = torch.arange(self.length - start)
        return {"input_ids": ids, "labels": labels.masked_fill(positions == 0, IGNORED), "position_ids": positions}
