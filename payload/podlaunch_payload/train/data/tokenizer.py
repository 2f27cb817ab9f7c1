"""Gives a model's tokenizer the chat template and the special tokens that `train.args` names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import templates


def configure(tokenizer: Any, args: Mapping[str, Any]) -> Any:
    """Changes the tokenizer and returns it. The rows are encoded with it, and it is saved with the model."""
    for name in ("eos_token", "pad_token"):
        if (token := args.get(name)) is None:
            continue
        if token not in tokenizer.get_vocab():
            known = [each.content for each in tokenizer.added_tokens_decoder.values()]
            raise InputError(
                f"train.args.{name}: {token!r:.80} is not a token of the model's tokenizer. {nearest(token, known)}"
            )
        # Loading the saved tokenizer would make the token special, so it has to be special in training too.
        tokenizer.add_special_tokens({name: token})
    if template := own_template(args):
        tokenizer.chat_template = template
        templates.prepare(tokenizer)
    return tokenizer


def own_template(args: Mapping[str, Any]) -> str | None:
    """Returns the text of the job's own chat template, if it has one."""
    path = args.get("chat_template_path")
    # Settling a job makes the path absolute. A stored run with a relative one never tokenized with that template.
    return text.read_small(Path(path)) if path and Path(path).is_absolute() else None
