"""Gives a model's tokenizer the chat template and the special tokens that `train.args` names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import templates


def configure(tokenizer: Any, args: Mapping[str, Any]) -> Any:
    """Change the tokenizer in place, and return it. It encodes the rows, and is saved with the model."""
    for name in ("eos_token", "pad_token"):
        token = args.get(name)
        if token is None:
            continue
        if token not in tokenizer.get_vocab():
            known = [added.content for added in tokenizer.added_tokens_decoder.values()]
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
    """Return the text of the job's own chat template, if it has one."""
    path = args.get("chat_template_path")
    # Validating a job makes the path absolute. A relative path comes from a run of a release that ignored the setting,
    # and that run must keep its tokens.
    return text.read_small(Path(path)) if path and Path(path).is_absolute() else None
