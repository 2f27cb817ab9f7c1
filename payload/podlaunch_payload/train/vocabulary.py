"""Gives a model embeddings for the tokens of `train.special_tokens`.

The embeddings are lengthened in a copy of the model's files, and not after loading. So every way of loading the model
finds them: in 4 bits, sharded, or as the reference model that trl loads by itself.
"""

import atexit
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.torch
import torch
import transformers

from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import files, locks
from podlaunch_payload.train import architecture
from podlaunch_payload.train.tasks import fetch

if TYPE_CHECKING:  # a script's model is also loaded with this, in an environment that may lack pydantic
    from podlaunch_payload.train.recipe import Recipe

_INDEX = "model.safetensors.index.json"


def with_embeddings(recipe: "Recipe", tokenizer: Any, base_tokenizer: Any) -> "Recipe":
    """Return the recipe with a model that has embeddings for the tokens that `tokenizer` adds to `base_tokenizer`."""
    known = base_tokenizer.get_vocab()
    pieces = {
        tokenizer.convert_tokens_to_ids(token): base_tokenizer(token, add_special_tokens=False)["input_ids"]
        for token in recipe.special_tokens
        if token not in known
    }
    if not pieces:
        return recipe
    if recipe.method == "scratch":
        rows = max(architecture.config_of(recipe).vocab_size, max(pieces) + 1)
        return recipe.model_copy(update={"config": recipe.config | {"vocab_size": rows}})
    if attempt := own_attempt():
        folder = attempt.extended_model
    else:
        folder = Path(tempfile.mkdtemp(prefix="podlaunch-model-")) / "model"
        atexit.register(files.remove, folder.parent)
    _extend(fetch.folder_of(recipe.model, recipe.revision), folder, pieces, recipe.trusts_code)
    return recipe.model_copy(update={"model": str(folder), "revision": None})


def shards_of(model: Path) -> list[Path]:
    return sorted(model.glob("model*.safetensors"))


def stored_shapes(shards: list[Path]) -> dict[str, list[int]]:
    """Return the shape of each tensor in these safetensors files, by name. Only their headers are read."""
    shapes: dict[str, list[int]] = {}
    for shard in shards:
        with safetensors.safe_open(shard, "pt") as opened:
            shapes |= {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118, not a dict
    return shapes


def token_tables(shapes: Mapping[str, list[int]], vocabulary: int) -> list[str]:
    """Return the names of the tensors that have a row for each token: the embedding, the head and the head's bias."""
    return [name for name, shape in shapes.items() if shape[:1] == [vocabulary] and not re.search(r"\.\d+\.", name)]


def lengthened(table: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a table with `rows` rows. Each added row is the mean of the old ones."""
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])


def write_config(base: Path, target: Path, rows: int, trust_remote_code: bool) -> None:
    """Write the base model's config with a vocabulary of `rows` tokens, and its index of shards, if it has one."""
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    config.get_text_config().vocab_size = rows
    files.write_atomically(target / "config.json", config.to_json_string().encode(), durable=False)
    if (base / _INDEX).exists():
        index = json.loads((base / _INDEX).read_bytes()) | {"metadata": {}}  # its totals are those of the base
        files.write_atomically(target / _INDEX, json.dumps(index, indent=2).encode(), durable=False)


def size_of(model: Path, trust_remote_code: bool) -> int:
    """Return the number of tokens that a model has embeddings for."""
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    return int(config.get_text_config().vocab_size)


def _extend(base: Path, target: Path, pieces: Mapping[int, list[int]], trust_remote_code: bool) -> None:
    """Make `target` a copy of the model `base` with embeddings for new tokens. The host's first rank does the work.

    `pieces` gives the id of each new token, and the ids that the base model's tokenizer splits its text into. The
    token starts as their mean, which is close to what the model saw for that text before.
    """
    with locks.holding(target.with_suffix(".lock")):
        if target.exists():
            return
        shards, old_rows = shards_of(base), size_of(base, trust_remote_code)
        tables, rows = token_tables(stored_shapes(shards), old_rows), max(old_rows, max(pieces) + 1)
        if not tables:
            raise InputError(
                "train.special_tokens: the model has no embedding in a safetensors file. Save the model again with "
                "save_pretrained, or remove this setting."
            )
        draft = files.temporary_beside(target)
        draft.mkdir(parents=True)
        for path in base.iterdir():
            if path in shards and stored_shapes([path]).keys() & tables:
                tensors = safetensors.torch.load_file(path)
                tensors |= {name: _with_tokens(tensors[name], rows, pieces) for name in tensors.keys() & tables}
                safetensors.torch.save_file(tensors, draft / path.name, metadata={"format": "pt"})
            elif path.name not in ("config.json", _INDEX):
                (draft / path.name).symlink_to(path.resolve())
        write_config(base, draft, rows, trust_remote_code)
        draft.rename(target)


def _with_tokens(table: torch.Tensor, rows: int, pieces: Mapping[int, list[int]]) -> torch.Tensor:
    longer = lengthened(table, rows)
    for token_id, piece_ids in pieces.items():
        if piece_ids:  # a tokenizer without a token for unknown text may drop all of it
            longer[token_id] = longer[piece_ids].mean(0, dtype=torch.float32)
    return longer
