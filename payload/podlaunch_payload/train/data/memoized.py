"""Gives the ids that a tokenizer gives a text, without tokenizing again the parts that it has seen before.

A text is split only where the tokenizer's own settings show that no token can reach across: before a chat template's
added tokens, and before the space that starts a word. A tokenizer with other settings gets each text whole.
"""

import bisect
import json
import re
from collections.abc import Callable
from typing import Any

# A space that follows a letter, a digit or a punctuation mark.
_WORD_START = re.compile(r" (?<=[\w!-~] )")
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The alternatives in the pre-tokenizers of Llama 3, Qwen, Mistral, gpt-oss and others. None looks behind, and none
# matches a space after anything but white space. So a pattern that is made of them splits at every `_WORD_START`.
_ALTERNATIVES = {
    _CONTRACTION,
    _LEAD + r"\p{L}+",
    _LEAD + r"[\p{L}\p{M}]+",
    *(f"{_LEAD}{_UPPER}{one}{_LOWER}{other}{end}" for one, other in ("*+", "+*") for end in ("", f"{_CONTRACTION}?")),
    *(r"\p{N}", r"\p{N}{1,3}"),
    *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
}
_ALTERNATIVE = re.compile(r"(?:\([^()]*\)|[^|])+")
_SPACE = "\u2581"  # as SentencePiece writes it
# How many characters of words, and of pieces, are kept. Pieces recur within a row, or else in nearly every row.
_WORD_CHARACTERS, _PIECE_CHARACTERS = 3_000_000, 500_000
_CHARACTERS_PER_KEY = 16  # stands for the memory that even a short key takes


class MemoizedTokenizer:
    """Tokenizes texts. The tokenizer must not gain tokens after this is made."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = _backend_of(tokenizer)
        self._piece_start = self._word_start = self._around = None
        self._pieces = _Memo(self._of_piece, _PIECE_CHARACTERS)
        self._first_words = _Memo(self._encode, _PIECE_CHARACTERS)
        self._words = _Memo(lambda word: self._encode(" " + word), _WORD_CHARACTERS)
        if self._backend and not self._backend.encode_special_tokens:
            added = list(self._backend.get_added_tokens_decoder().values())
            if not any(token.single_word for token in added):  # such a token depends on the text on both its sides
                self._piece_start = _piece_start(tokenizer, added)
                self._word_start = _word_start(self._backend, added)
            self._around = _ids_around(self._backend)

    def __call__(self, text: str) -> list[int]:
        """Return a text's ids, without the special tokens that the tokenizer can put around it."""
        return self.with_prefixes(text)[0]

    def with_prefixes(self, text: str) -> tuple[list[int], Callable[[int], list[int]]]:
        """Return a text's ids, and a function that gives the ids of the text before an offset."""
        ids: list[int] = []
        # For each piece: its offset, the offset past its added token, and the number of ids before it.
        starts, known_from, counts = [0], [0], [0]
        for token in self._piece_start.finditer(text) if self._piece_start else ():
            start, end = token.span()
            ids += self._pieces[text[starts[-1] : start]]
            starts.append(start)
            known_from.append(end)
            counts.append(len(ids))
        ids += self._pieces[text[starts[-1] :]]

        def before(offset: int) -> list[int]:
            piece = bisect.bisect(known_from, offset) - 1
            prefix = ids[: counts[piece]]
            prefix += self._pieces[text[starts[piece] : offset]]
            return prefix

        return ids, before

    def with_special_tokens(self, text: str) -> list[int]:
        if self._around is None:
            return list(self._tokenizer(text, verbose=False)["input_ids"])
        before, after = self._around
        return before + self._of_piece(text) + after

    def _of_piece(self, text: str) -> list[int]:
        if not self._word_start:
            return self._encode(text)
        first, *words = self._word_start.split(text)
        ids = list(self._first_words[first])
        for word in map(self._words.__getitem__, words):
            ids += word
        return ids

    def _encode(self, text: str) -> list[int]:
        if not self._backend:
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


class _Memo(dict[str, tuple[int, ...]]):
    """The ids of texts, made when they are first looked up. It starts afresh when it is full."""

    def __init__(self, encode: Callable[[str], list[int]], characters: int) -> None:
        self._encode, self._characters, self._used = encode, characters, 0

    def __missing__(self, text: str) -> tuple[int, ...]:
        if self._used > self._characters:
            self.clear()
            self._used = 0
        self._used += len(text) + _CHARACTERS_PER_KEY
        ids = self[text] = tuple(self._encode(text))
        return ids


def _backend_of(tokenizer: Any) -> Any:
    """Return the tokenizer's Rust backend, or None if it has none or calling the tokenizer does more than call that."""
    import transformers

    usual = transformers.PreTrainedTokenizerFast
    if any(getattr(type(tokenizer), name, None) is not getattr(usual, name) for name in ("__call__", "_encode_plus")):
        return None
    tokenizer("")  # turns off any truncation and padding that the backend was saved with
    backend = tokenizer.backend_tokenizer
    return backend if hasattr(backend, "encode_batch_fast") else None


def _ids_around(backend: Any) -> tuple[list[int], list[int]] | None:
    """Return the ids that the tokenizer puts before and after a text, or None if a sample does not show them."""
    encoding = backend.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not own or encoding.ids[own[0] : own[-1] + 1] != backend.encode("a", add_special_tokens=False).ids:
        return None
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def _piece_start(tokenizer: Any, added: list[Any]) -> re.Pattern[str] | None:
    """Return a pattern for the template's added tokens. The tokenizer splits a text at them before anything else."""
    named = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    raw = [token for token in added if not token.normalized]
    patterns = []
    for token in raw:
        text = token.content
        if len(text) < 2 or text not in named or text[0].isspace():
            continue
        if any(text[0] in other.content[1:] and _may_overlap(other.content, text) for other in raw):
            continue
        takes_space_before = any(other.lstrip for other in raw if other.content.startswith(text))
        first, rest = re.escape(text[0]), re.escape(text[1:])
        patterns.append(rf"{first}(?<!\s{first}){rest}" if takes_space_before else first + rest)
    return re.compile("|".join(patterns)) if patterns else None


def _may_overlap(earlier: str, later: str) -> bool:
    """Return whether a text could hold `later` at a position inside `earlier`."""
    return any(earlier.startswith(later, at) or later.startswith(earlier[at:]) for at in range(1, len(earlier)))


def _word_start(backend: Any, added: list[Any]) -> re.Pattern[str] | None:
    """Return a pattern for the spaces that no token reaches across, or None if the settings do not show any."""
    normalizers = [step for step in _steps(backend.normalizer, "normalizers") if step["type"] != "NFC"]
    splitters = _steps(backend.pre_tokenizer, "pretokenizers")
    if any(re.search(r"\S ", token.content) for token in added):
        return None
    # The last characters of the tokens that may take the space after them.
    joining = {token.content[-1] for token in added if token.rstrip}
    if not normalizers and splitters and _splits_words(splitters):
        return _word_start_except_after(joining)
    if _only_marks_spaces(normalizers, splitters) and _merges_freely(backend.model):
        for token in backend.get_vocab():
            if _SPACE in token[1:]:
                joining.update(re.findall(f"(?s)(.)(?={_SPACE})", token))
        return _word_start_except_after(joining)
    return None


def _word_start_except_after(characters: set[str]) -> re.Pattern[str]:
    listed = re.escape("".join(sorted(characters)))
    return re.compile(f"{_WORD_START.pattern}(?<![{listed}] )") if listed else _WORD_START


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    """Return the settings of each step of a normalizer or a pre-tokenizer."""
    if component is None:
        return []
    settings = json.loads(component.__getstate__())
    return list(settings.get(key, [settings]))


def _splits_words(splitters: list[dict[str, Any]]) -> bool:
    """Return whether a byte-level pre-tokenizer starts a new word at every `_WORD_START`."""
    *earlier, last = splitters
    patterns = [step for step in earlier if step["type"] != "Digits"]
    if last["type"] != "ByteLevel" or not all(map(_is_known_split, patterns)):
        return False
    # After other steps, a space would be added to every word that they make.
    return bool(patterns or last["use_regex"]) and not (earlier and last["add_prefix_space"])


def _is_known_split(step: dict[str, Any]) -> bool:
    if step["type"] != "Split" or (step["behavior"], step["invert"]) not in (("Isolated", False), ("Removed", True)):
        return False
    alternatives = set(_ALTERNATIVE.findall(step["pattern"].get("Regex", "")))
    return r"\s+" in alternatives and alternatives <= _ALTERNATIVES


def _only_marks_spaces(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
    """Return whether the model gets the text as it is, with SentencePiece's mark for each space."""
    if normalizers == [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]:
        return all(step.get("pattern") == {"String": " "} and not step["invert"] for step in splitters)
    return not normalizers and [step.get("replacement") for step in splitters] == [_SPACE]


def _merges_freely(model: Any) -> bool:
    """Return whether a model is BPE that treats all positions in a word alike, and has a token for the space."""
    if type(model).__name__ != "BPE" or model.token_to_id(_SPACE) is None or not model.byte_fallback:
        return False
    return not (model.ignore_merges or model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)
