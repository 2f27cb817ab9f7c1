"""Checks that a job has usable rows, without torch and before any host is created.

If the Hub does not answer, these functions raise ConnectionError.
"""

import itertools
import os
from pathlib import Path
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import architecture, retrying
from podlaunch_payload.train.data import examples, mixture, rows, tokenized
from podlaunch_payload.train.data.tokenizer import configure
from podlaunch_payload.train.recipe import Recipe

# Data within these limits is tokenized completely, which takes seconds.
_SMALL_BYTES = 5_000_000
_SMALL_TOKENS = 2_000_000


def check(recipe: Recipe, token: str | None, cache: Path) -> list[str]:
    """Return the warnings from tokenizing the rows. Raise InputError if no row is usable.

    Large data and Hub data sets are read only up to the first usable row, and the warnings cover only those rows,
    unless `cache` has them tokenized already.
    """
    max_length, warnings = recipe.length_limit, []
    if recipe.trainer_args.get("packing") and recipe.args.get("max_length", 1) is None:
        raise InputError("train.args.max_length: packing makes rows of one length. Give a number of tokens.")
    tokenizer = load_tokenizer(recipe, token)
    if recipe.config:
        architecture.config_of(recipe, token)  # raises InputError if `train.config` does not suit the model
    counted = []  # the tally of each training source that was read to its end
    for source, data in itertools.zip_longest(recipe.sources(), recipe.mixture):
        args = recipe.trainer_args
        if is_small(source) and not source.limit:
            tally = tokenized.of(source, tokenizer, max_length, args, cache=cache).tally
        elif found := tokenized.cached(source, tokenizer, max_length, args, cache, token):
            tally = found.tally
        else:
            tally, token_budget = examples.Tally(), _SMALL_TOKENS if is_small(source) else 0
            stream = examples.stream(source, tokenizer, max_length, tally, token, may_stop_early=True, args=args)
            if any(tally.tokens > token_budget for _ in stream):  # stops reading as soon as this is true
                warnings += [f"{warning}. `launch data` counts the rows beyond these." for warning in tally.warnings()]
                _check_agent_rows(source, tokenizer, recipe, token, cache)
                continue
        warnings += tally.warnings()
        if data:
            data.held_out_of_usable(tally.usable_rows)
            counted.append(tally)
    if len(counted) == len(recipe.mixture):
        drawn = recipe.rows_drawn([tally.usable_rows for tally in counted])
        warnings += recipe.objective_entry.data_warnings(mixture.sequences_drawn(counted, drawn), recipe.trainer_args)
    return warnings


def _check_agent_rows(source: rows.Source, tokenizer: Any, recipe: Recipe, token: str | None, cache: Path) -> None:
    """Tokenize the first row of each kind of agent data, to raise InputError if the chat template cannot show it."""
    if not (indices := set(rows.check(source, token, cache).first_rows.values())):
        return
    parser, maker = rows.Parser(source), examples.Maker(source, tokenizer, recipe.length_limit, recipe.trainer_args)
    records = itertools.islice(rows.records(source, parser.unused, token, may_stop_early=True), max(indices) + 1)
    for index, record in enumerate(records):
        if index in indices:
            maker.example(parser.parse(record), examples.Tally())


def load_tokenizer(recipe: Recipe, token: str | None) -> Any:
    """Return the model's tokenizer, with the chat template and the special tokens that the job sets."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would warn that torch is not installed
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            recipe.model,
            revision=recipe.revision,
            token=token,
            trust_remote_code=recipe.trusts_code,
        )
    except Exception as error:  # transformers passes on whatever the Hub's client and the parsers raise
        if retrying.is_unreachable(error):
            raise ConnectionError(f"{recipe.model}: the Hub does not answer. Check the network.") from error
        reason = str(error).strip().partition("\n")[0].rstrip(".: ")
        if rows.is_local(recipe.model):
            advice = "Save one there with save_pretrained."
        else:
            advice = "Check the name; a private or gated model needs HF_TOKEN."
        raise InputError(f"train.model: no tokenizer loads from {recipe.model}: {reason:.300}. {advice}") from error
    # If the model has a config but no tokenizer files, transformers returns a tokenizer with only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"train.model: {recipe.model} has no tokenizer. Save one there with save_pretrained.")
    return configure(tokenizer, recipe.args, recipe.special_tokens)


def is_small(source: rows.Source) -> bool:
    """Return whether a source is on this machine, and takes only seconds to read."""
    if not rows.is_local(source.location):
        return False
    return bool(source.limit) or sum(path.stat().st_size for path in rows.local_files(source)) <= _SMALL_BYTES
