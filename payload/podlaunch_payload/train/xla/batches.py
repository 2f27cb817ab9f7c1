"""Batches of one shape, so that XLA compiles a step once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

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

    @classmethod
    def of(cls, config: Any, tokenizer: Any) -> Self:
        pad_id = next(id_ for id_ in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if id_ is not None)
        return cls(config.train_batch_size, config.max_length, pad_id, config.truncation_mode == "keep_end")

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


class PairCollator(Collator):
    """Makes two sequences of each pair: the prompt with the chosen answer, and then with the rejected one.

    They are neighbours, so a pair is on one device. `targets` has the next token wherever that is scored.
    """

    def __call__(self, examples: list[dict[str, list[int]]]) -> dict[str, Any]:
        sequences = []
        for pair in examples:
            prompt = pair["prompt_ids"]
            for answer in (pair["chosen_ids"], pair["rejected_ids"]):  # a token that is only context is stored as `~id`
                labels = [IGNORED] * len(prompt) + [id_ if id_ >= 0 else IGNORED for id_ in answer]
                sequences.append({"input_ids": prompt + [max(id_, ~id_) for id_ in answer], "labels": labels})
        batch = Collator(2 * self.rows, self.length, self.pad_id, self.keeps_end)(sequences)
        targets = batch.pop("labels").roll(-1, 1)  # the first token, which comes round to the end, has no label
        return batch | {"targets": targets}
