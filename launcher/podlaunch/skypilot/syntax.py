"""Finds the commands of a bash script and how each character is quoted, so that parts of it can be rewritten safely.

This is not a whole parser. It never fails: what it does not understand stays part of a word, and is left as it is.
"""

import re
import shlex
from dataclasses import dataclass, field
from enum import Enum, auto

_OPERATOR = re.compile(r"&&|\|\||;;|\|&|[;|()\n]|&(?!>)")
_BLANK = re.compile(r"(?:[ \t]|\\\n)+")
_HEREDOC = re.compile(r"""(?<!<)<<(?!<)-?[ \t]*(['"\\]?)([A-Za-z_][\w.-]*)['"]?""")
_REDIRECTION = re.compile(r"(?:\d*|&)[<>]+&?(.*)", re.DOTALL)
_JOINING = ("&&", "||", "|", "|&")
_OPENING = ("if", "while", "until", "for", "select", "case", "{")
_CLOSING = ("fi", "done", "esac", "}")


class Quoting(Enum):
    NONE = auto()
    DOUBLE = auto()  # also the text of a here-document that expands variables
    SINGLE = auto()
    LITERAL = auto()  # the text of a here-document that expands nothing
    COMMENT = auto()


@dataclass(frozen=True)
class Word:
    start: int
    end: int
    raw: str

    @property
    def value(self) -> str:
        """The word without its quotes. Variables are not expanded."""
        try:
            return "".join(shlex.split(self.raw.replace("\\\n", "")))
        except ValueError:
            return self.raw


@dataclass
class Command:
    """A simple command. `blocks` number the branches, loops and groups that it is in, the outermost first."""

    words: list[Word]
    blocks: tuple[int, ...]
    operator: str  # that follows it

    @property
    def start(self) -> int:
        return self.words[0].start

    @property
    def end(self) -> int:
        return self.words[-1].end

    @property
    def text(self) -> str:
        return " ".join(word.raw for word in self.words)

    @property
    def arguments(self) -> list[Word]:
        """The words without redirections, the program first."""
        kept, is_target = [], False
        for word in self.words:
            redirection = _REDIRECTION.fullmatch(word.raw)
            if not redirection and not is_target:
                kept.append(word)
            is_target = bool(redirection and not redirection[1])
        return kept


@dataclass
class Script:
    """`chains` are the commands that `&&`, `||` and `|` join. `quoting` has an entry for each character."""

    text: str
    quoting: list[Quoting]
    chains: list[list[Command]] = field(default_factory=list)

    @property
    def commands(self) -> list[Command]:
        return [command for chain in self.chains for command in chain]

    @property
    def code(self) -> str:
        """The text without its comments."""
        return "".join(char for char, how in zip(self.text, self.quoting, strict=True) if how is not Quoting.COMMENT)


def parse(text: str) -> Script:
    return _Scanner(text).scan()


def edited(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Replaces spans of the text, each given as its start, its end and what takes its place. None may overlap."""
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._script = Script(text, [Quoting.NONE] * len(text))
        self._words: list[Word] = []
        self._blocks: list[tuple[str, int]] = []  # each one's opening keyword, and the number of its current branch
        self._heredocs: list[tuple[str, bool]] = []  # those that start at the next line: their ends, and if literal
        self._is_joined = False

    def scan(self) -> Script:
        text, at = self._text, 0
        while at < len(text):
            if blank := _BLANK.match(text, at):
                at = blank.end()
            elif text[at] == "#":
                at = self._mark(at, self._line_end(at), Quoting.COMMENT)
            elif operator := _OPERATOR.match(text, at):
                self._end_command(operator[0], at)
                at = self._skip_heredocs(operator.end()) if operator[0] == "\n" else operator.end()
            else:
                end = self._word_end(at)
                self._add_word(Word(at, end, text[at:end]))
                at = end
        self._end_command("\n", at)
        return self._script

    def _add_word(self, word: Word) -> None:
        keyword = "" if self._words else word.raw
        if word.raw == "{" and self._words and self._words[0].raw == "function":
            self._words, keyword = [], "{"
        if keyword in _OPENING:
            self._blocks.append((keyword, word.start))
        elif keyword in _CLOSING:
            del self._blocks[-1:]
        elif keyword in ("then", "elif", "else", "do"):
            self._blocks[-1:] = [(keyword, word.start)]
        else:
            self._words.append(word)

    def _end_command(self, operator: str, at: int) -> None:
        if self._words:
            if not self._is_joined or not self._script.chains:
                self._script.chains.append([])
            self._script.chains[-1].append(Command(self._words, tuple(number for _, number in self._blocks), operator))
        if self._words or operator != "\n":  # a chain goes on past a line that ends in its operator
            self._is_joined = operator in _JOINING
        self._words = []
        if operator == "(":
            self._blocks.append(("(", at))
        elif operator == ")" and self._blocks and self._blocks[-1][0] == "(":  # otherwise it ends a pattern of `case`
            self._blocks.pop()

    def _word_end(self, at: int) -> int:
        text = self._text
        while at < len(text) and text[at] not in " \t":
            if _OPERATOR.match(text, at) and not (text[at] == "&" and text[at - 1] in "<>"):
                break
            at = self._step(at)
        return min(at, len(text))

    def _step(self, at: int) -> int:
        """Returns the end of the unquoted character, the quotation or the substitution that starts here."""
        text = self._text
        if heredoc := _HEREDOC.match(text, at):
            self._heredocs.append((heredoc[2], bool(heredoc[1])))
            return heredoc.end()
        if text[at] == "'":
            closing = text.find("'", at + 1)
            return self._mark(at + 1, len(text) if closing < 0 else closing, Quoting.SINGLE) + 1
        if text[at] == '"':
            return self._double_quotes_end(at + 1)
        if text.startswith(("$(", "<(", ">(", "=("), at):
            return self._nested_end(at + 2, ")")
        if text.startswith("${", at):
            return self._nested_end(at + 2, "}")
        if text[at] == "`":
            return self._nested_end(at + 1, "`")
        return at + (2 if text[at] == "\\" else 1)

    def _double_quotes_end(self, at: int) -> int:
        text = self._text
        while at < len(text) and text[at] != '"':
            if text.startswith(("$(", "`"), at):
                at = self._step(at)
            else:
                at = self._mark(at, at + (2 if text[at] == "\\" else 1), Quoting.DOUBLE)
        return at + 1

    def _nested_end(self, at: int, closing: str) -> int:
        text = self._text
        while at < len(text) and text[at] != closing:
            if text[at] == "\n":
                at = self._skip_heredocs(at + 1)
            elif text[at] == "#" and text[at - 1].isspace() and closing == ")":
                at = self._mark(at, self._line_end(at), Quoting.COMMENT)
            else:
                at = self._nested_end(at + 1, ")") if text[at] == "(" and closing == ")" else self._step(at)
        return at + 1

    def _skip_heredocs(self, at: int) -> int:
        for delimiter, is_literal in self._heredocs:
            last = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(self._text, at)
            at = self._mark(
                at, last.end() if last else len(self._text), Quoting.LITERAL if is_literal else Quoting.DOUBLE
            )
        self._heredocs = []
        return at

    def _line_end(self, at: int) -> int:
        end = self._text.find("\n", at)
        return len(self._text) if end < 0 else end

    def _mark(self, start: int, end: int, quoting: Quoting) -> int:
        end = min(end, len(self._text))
        self._script.quoting[start:end] = [quoting] * (end - start)
        return end
