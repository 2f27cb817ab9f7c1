"""Gives a model's tokenizer the chat template and the special tokens that the job names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.data import templates


def configure(tokenizer: Any, args: Mapping[str, Any], special_tokens: Sequence[str] = ()) -> Any:
    """Change the tokenizer in place, and return it. It encodes the rows, and is saved with the model."""
    added = _add_tokens(tokenizer, special_tokens)
    for name in ("eos_token", "pad_token"):
        token = args.get(name)
        if token is None:
            continue
        if token not in tokenizer.get_vocab():
            known = [token.content for token in tokenizer.added_tokens_decoder.values()]
            raise InputError(
                f"train.args.{name}: {token!r:.80} is not a token of the model's tokenizer. {nearest(token, known)} "
                "To add it, list it under train.special_tokens."
            )
        # Loading the saved tokenizer would make the token special, so it has to be special in training too.
        tokenizer.add_special_tokens({name: token})
    if template := own_template(args):
        tokenizer.chat_template = template
        templates.prepare(tokenizer)
    if added and tokenizer.chat_template:
        _mark_frame_as_special(tokenizer, added)
    return tokenizer


def _add_tokens(tokenizer: Any, texts: Sequence[str]) -> list[str]:
    """Make each text a single token, and return those that were not added tokens already."""
    if not texts:
        return []
    from tokenizers import AddedToken

    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    new = [token for token in texts if token not in known]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    return new


def _mark_frame_as_special(tokenizer: Any, added: list[str]) -> None:
    """Mark as special the tokens that the chat template puts around plain turns.

    Decoding leaves out special tokens. The others, such as <answer>, are part of what the model says, so reward
    functions and people have to see them.
    """
    frame = templates.Template.of(tokenizer).render([{"role": role, "content": ""} for role in ("user", "assistant")])
    tokenizer.add_tokens([token for token in added if token in frame], special_tokens=True)


def own_template(args: Mapping[str, Any]) -> str | None:
    """Return the text of the job's own chat template, if it has one."""
    path = args.get("chat_template_path")
    # Validating a job makes the path absolute. A relative path comes from a run of a release that ignored the setting,
    # and that run must keep its tokens.
    return text.read_small(Path(path)) if path and Path(path).is_absolute() else None
