"""Counts a row's tokens without transformers, whose import alone takes longer than a whole plan."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from podlaunch.sizing.modelfiles import ModelFiles
from podlaunch_payload.train.data import templates, transcript
from podlaunch_payload.train.data.tokenizer import own_template
from podlaunch_payload.train.data.turns import Row, TokenIds, text_of

BYTES_PER_TOKEN = 4
# An allowance for the role and the markers of a chat turn, when no template can be applied.
_EXTRA_TOKENS_PER_TURN = 6


class TokenCounter:
    """Counts the tokens of rows. `args` are the job's `train.args`.

    With `are_prompts`, each row is counted as the model sees it before it generates: with the opening of the answer.
    Without a tokenizer.json it estimates from the number of bytes, and `has_tokenizer` is false.
    """

    def __init__(
        self,
        files: ModelFiles,
        args: Mapping[str, Any] | None = None,
        special_tokens: Sequence[str] = (),
        are_prompts: bool = False,
    ) -> None:
        self._are_prompts = are_prompts
        self._tokenizer: Any = None
        self._writer: transcript.Writer | None = None
        if path := files.find("tokenizer.json"):
            with contextlib.suppress(Exception):  # the tokenizers library raises plain Exception
                self._load(str(path), files, args or {}, special_tokens)
        self.has_tokenizer = self._tokenizer is not None

    def _load(self, path: str, files: ModelFiles, args: Mapping[str, Any], special_tokens: Sequence[str]) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_file(path)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.add_special_tokens(list(special_tokens))
        config_path = files.find("tokenizer_config.json")
        settings = json.loads(config_path.read_text(encoding="utf-8")) if config_path else {}
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in [*settings.items(), *args.items()]
            if token and name in ("bos_token", "eos_token", "pad_token")
        }
        source = own_template(args) or _template_of_model(files, settings) or templates.PLAIN_TEMPLATE
        for_tools = own_template(args) or _template_of_model(files, settings, "tool_use") or source
        added = {token.content: token.special for token in self._tokenizer.get_added_tokens_decoder().values()}
        template = templates.Template.of_source(source, for_tools, special)
        self._writer = transcript.Writer(template, added, special.get("eos_token"))

    def __call__(self, rows: Sequence[Row | TokenIds]) -> list[int]:
        texts, extras = zip(*map(self._text_of, rows), strict=True)
        if self._tokenizer:
            counts = [len(encoding) for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            counts = [math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN) for text in texts]
        return [count + extra for count, extra in zip(counts, extras, strict=True)]

    def _text_of(self, row: Row | TokenIds) -> tuple[str, int]:
        """Return a row's text, and the number of tokens that training adds to that text."""
        if isinstance(row, TokenIds):
            return "", len(row.input_ids)
        if isinstance(row, str):
            end = 0 if self._are_prompts else 1
            return row, end + (self._tokenizer.num_special_tokens_to_add(False) if self._tokenizer else 0)
        with contextlib.suppress(Exception):  # a template can raise anything; `launch data` reports its error
            if self._writer:
                turns, rendered = self._writer.template.accepted(row, self._are_prompts)
                return self._writer.write(turns, rendered).text if turns[-1]["role"] == "assistant" else rendered, 0
        return "\n".join(text_of(turn) for turn in row), _EXTRA_TOKENS_PER_TURN * len(row)


def _template_of_model(files: ModelFiles, settings: dict[str, Any], name: str = "default") -> str | None:
    """Return the model's chat template of this name. As in transformers, a file comes before the settings."""
    if path := files.find("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"):
        return path.read_text(encoding="utf-8")
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == name), None)
    elif name != "default":
        return None
    return str(source) if source else None
