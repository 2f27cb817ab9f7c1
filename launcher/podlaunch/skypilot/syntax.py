"""Finds the commands of a bash script and how each character is quoted, so that parts of it can be rewritten safely.

This is not a full parser. It never fails: what it does not understand stays part of a word, and is left as it is.
`shlex` only removes a word's quotes, since it gives no positions and knows no here-documents or substitutions.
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
    """One word of a command as it was written, with its position in the script."""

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
    """A simple command. `blocks` identify the branches, loops and groups around it, the outermost first."""

    words: list[Word]
    blocks: tuple[int, ...]
    operator: str  # the operator that follows the command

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
    """A parsed script. A chain is a list of commands joined by `&&`, `||` or `|`. `quoting` is by character."""

    text: str
    quoting: list[Quoting]
    chains: list[list[Command]] = field(default_factory=list)

    @property
    def commands(self) -> list[Command]:
        return [command for chain in self.chains for command in chain]

    @property
    def code(self) -> str:
        """The text without its comments."""
        return "".join(
            char for char, quoting in zip(self.text, self.quoting, strict=True) if quoting is not Quoting.COMMENT
        )


def parse(text: str) -> Script:
    return _Scanner(text).scan()


def edited(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Replace spans of the text. Each edit is (start, end, replacement), and no two may overlap."""
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._script = Script(text, [Quoting.NONE] * len(text))
        self._words: list[Word] = []
        self._blocks: list[tuple[str, int]] = []  # the open blocks: the keyword and position of each one's branch
        self._heredocs: list[tuple[str, bool]] = []  # (delimiter, is literal) of those that start at the next line
        self._is_joined = False

    def scan(self) -> Script:
        text, position = self._text, 0
        while position < len(text):
            if blank := _BLANK.match(text, position):
                position = blank.end()
            elif text[position] == "#":
                position = self._mark(position, self._line_end(position), Quoting.COMMENT)
            elif operator := _OPERATOR.match(text, position):
                self._end_command(operator[0], position)
                position = self._skip_heredocs(operator.end()) if operator[0] == "\n" else operator.end()
            else:
                end = self._word_end(position)
                self._add_word(Word(position, end, text[position:end]))
                position = end
        self._end_command("\n", position)
        return self._script

    def _add_word(self, word: Word) -> None:
        """Add a word to the current command, unless it is a keyword that opens, continues or closes a block."""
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

    def _end_command(self, operator: str, position: int) -> None:
        if self._words:
            if not self._is_joined or not self._script.chains:
                self._script.chains.append([])
            self._script.chains[-1].append(Command(self._words, tuple(number for _, number in self._blocks), operator))
        if self._words or operator != "\n":  # a chain goes on past a line that ends in its operator
            self._is_joined = operator in _JOINING
        self._words = []
        if operator == "(":
            self._blocks.append(("(", position))
        elif operator == ")" and self._blocks and self._blocks[-1][0] == "(":  # otherwise it ends a pattern of `case`
            self._blocks.pop()

    def _word_end(self, position: int) -> int:
        text = self._text
        while position < len(text) and text[position] not in " \t":
            # The `&` of a redirection such as `2>&1` is part of the word.
            if _OPERATOR.match(text, position) and not (text[position] == "&" and text[position - 1] in "<>"):
                break
            position = self._step(position)
        return min(position, len(text))

    def _step(self, position: int) -> int:
        """Return the end of the unquoted character, the quotation or the substitution that starts here."""
        text = self._text
        if heredoc := _HEREDOC.match(text, position):
            self._heredocs.append((heredoc[2], bool(heredoc[1])))
            return heredoc.end()
        if text[position] == "'":
            closing = text.find("'", position + 1)
            return self._mark(position + 1, len(text) if closing < 0 else closing, Quoting.SINGLE) + 1
        if text[position] == '"':
            return self._double_quotes_end(position + 1)
        if text.startswith(("$(", "<(", ">(", "=("), position):
            return self._nested_end(position + 2, ")")
        if text.startswith("${", position):
            return self._nested_end(position + 2, "}")
        if text[position] == "`":
            return self._nested_end(position + 1, "`")
        return position + (2 if text[position] == "\\" else 1)

    def _double_quotes_end(self, position: int) -> int:
        text = self._text
        while position < len(text) and text[position] != '"':
            if text.startswith(("$(", "`"), position):
                position = self._step(position)
            else:
                position = self._mark(position, position + (2 if text[position] == "\\" else 1), Quoting.DOUBLE)
        return position + 1

    def _nested_end(self, position: int, closing: str) -> int:
        text = self._text
        while position < len(text) and text[position] != closing:
            if text[position] == "\n":
                position = self._skip_heredocs(position + 1)
            elif text[position] == "#" and text[position - 1].isspace() and closing == ")":
                position = self._mark(position, self._line_end(position), Quoting.COMMENT)
            else:
                position = (
                    self._nested_end(position + 1, ")")
                    if text[position] == "(" and closing == ")"
                    else self._step(position)
                )
        return position + 1

    def _skip_heredocs(self, position: int) -> int:
        for delimiter, is_literal in self._heredocs:
            last = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(self._text, position)
            position = self._mark(
                position, last.end() if last else len(self._text), Quoting.LITERAL if is_literal else Quoting.DOUBLE
            )
        self._heredocs = []
        return position

    def _line_end(self, position: int) -> int:
        end = self._text.find("\n", position)
        return len(self._text) if end < 0 else end

    def _mark(self, start: int, end: int, quoting: Quoting) -> int:
        """Record the quoting of a span, and return the span's end."""
        end = min(end, len(self._text))
        self._script.quoting[start:end] = [quoting] * (end - start)
        return end
