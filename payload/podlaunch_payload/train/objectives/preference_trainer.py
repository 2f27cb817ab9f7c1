"""Builds the Trainers for DPO and KTO. Only hosts import this module."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import trl
from datasets.fingerprint import Hasher
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.helper import locks
from podlaunch_payload.train import trl_training

_BATCHES_AT_ONCE = 100


def build_dpo(inputs: trl_training.TrainerInputs) -> Any:
    """Return trl's DPOTrainer or, on XLA, a Trainer whose batches all have one shape."""
    if trl_training.is_xla():
        from podlaunch_payload.train.xla import dpo

        return dpo.build(inputs)
    options = {"truncation_mode": inputs.config.truncation_mode}
    collator = Collator(DataCollatorForPreference, inputs.config, inputs.tokenizer, options)
    return trl_training.build_trl_trainer(DPOTrainer, inputs, data_collator=collator)


def build_kto(inputs: trl_training.TrainerInputs) -> Any:
    """Return trl's KTOTrainer."""
    collator = Collator(DataCollatorForUnpairedPreference, inputs.config, inputs.tokenizer, {})
    return trl_training.build_trl_trainer(KTOTrainer, inputs, data_collator=collator)


@dataclass(frozen=True)
class Collator:
    """Makes a batch with one of trl's collators, and keeps the tokens that are only context out of the loss.

    trl scores every token after the prompt, a tool's result too. `answers.Encoder` stores such a token as `~id`.
    """

    trl_class: Any
    config: Any
    tokenizer: Any
    options: dict[str, Any]

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        # The trainer settles the padding after it has been given the collator, so these are read for each batch.
        collate = self.trl_class(
            pad_token_id=self.tokenizer.pad_token_id,
            max_length=self.config.max_length,
            pad_to_multiple_of=self.config.pad_to_multiple_of,
            **self.options,
        )
        batch: dict[str, Any] = collate(examples)
        for prefix in ("", "KL_"):
            if (ids := batch.get(f"{prefix}input_ids")) is not None:
                batch[f"{prefix}completion_mask"].masked_fill_(ids < 0, 0)
                batch[f"{prefix}input_ids"] = torch.where(ids < 0, ~ids, ids)
        return batch


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """trl's trainer, for rows that are already tokenized."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


class KTOTrainer(trl.KTOTrainer):  # type: ignore[misc]
    """trl's trainer, for rows that are already tokenized."""

    def _prepare_dataset(self, dataset: Any, _: Any, args: Any, name: str) -> Any:
        """Order the rows as trl does, and give each the answer that is scored to estimate the KL divergence.

        That is the answer of the row before it in its batch. Trainer then reads the rows in this order.
        """
        if name == "train":
            dataset = dataset.shuffle(seed=args.seed, keep_in_memory=True)
        if not self.calculate_KL:
            return dataset
        size = args.per_device_train_batch_size

        def add_answers(table: Any) -> Any:
            batches = (range(start, min(start + size, len(table))) for start in range(0, len(table), size))
            before = [rows[place - 1] for rows in batches for place in range(len(rows))]
            return table.append_column("KL_completion_ids", table["completion_ids"].take(before))

        # The result depends on the run's seed and batch, so it does not go beside the tokenized rows, which runs share.
        with _attempt_file(f"kto-{name}.arrow") as path:
            mapped = dataset.with_format("arrow").map(
                add_answers,
                batched=True,
                batch_size=size * _BATCHES_AT_ONCE,
                cache_file_name=path,
                keep_in_memory=path is None,
                new_fingerprint=Hasher.hash((dataset._fingerprint, size)),
            )
        return mapped.with_format(None)


@contextlib.contextmanager
def _attempt_file(name: str) -> Iterator[str | None]:
    """Yield the path of a file that a host's ranks share, to one rank at a time. Outside a run, yield None."""
    attempt = own_attempt()
    if not attempt:
        yield None
        return
    attempt.rows.mkdir(exist_ok=True)
    with locks.holding((attempt.rows / name).with_suffix(".lock")):
        yield str(attempt.rows / name)
