"""Opens the text files that users write, whichever editor or system saved them."""

import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from podlaunch_payload.errors import InputError, closest

# What `json.detect_encoding` returns for a file that starts with a byte-order mark.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
# The first bytes of files that are often given a text file's extension by mistake.
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old or locked Office file",
    b"PAR1\x15": "a Parquet file",
    b"\x1f\x8b": "a gzip file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_SIGNATURE_BYTES = 8
SMALL_FILE_CHARACTERS = 1_000_000


def missing_path(path: Path) -> str:
    """Return the message for a path that does not exist. It suggests a similar name from the same folder."""
    intended = closest(path.name, (neighbour.name for neighbour in path.parent.glob("*")))
    advice = f"Did you mean '{intended}'?" if intended else "Check the path."
    return f"{path} does not exist. {advice}"


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> Iterator[TextIO]:
    """Open a text file, which may be gzipped, and turn every failure to read it into an InputError.

    A byte-order mark overrides `encoding`. Every kind of line ending is read as a newline. `advice` ends the message
    for text that cannot be decoded.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    chosen = "utf-8"
    try:
        with opener(path, "rb") as raw:
            chosen = _encoding_of(raw.read(_SIGNATURE_BYTES), path, encoding)
        with opener(path, "rt", encoding=chosen) as file:
            yield file
    except UnicodeError as error:
        with opener(path, "rt", encoding=chosen, errors="replace") as file:
            line = _first_undecodable_line(file)
        raise InputError(f"{path}:{line}: not {chosen.removesuffix('-sig').upper()} text. {advice}") from error
    except FileNotFoundError as error:
        raise InputError(missing_path(path)) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged or incomplete gzip file: {error}. Copy or compress it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a readable file.") from error


def read_small(path: Path) -> str:
    """Return the text of a settings file, which may be up to 1 MB long."""
    with open_text(path) as file:
        content = file.read(SMALL_FILE_CHARACTERS + 1)
    if len(content) > SMALL_FILE_CHARACTERS:
        raise InputError(f"{path} is over 1 MB, too large for a settings file. Is it the file that you meant?")
    return content


def _encoding_of(start: bytes, path: Path, given: str | None) -> str:
    for signature, kind in _BINARY_SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"{path} is not text but {kind}. Correct its extension, or save it as UTF-8 text.")
    detected = json.detect_encoding(start)
    return given if given and detected not in _MARKED_ENCODINGS else detected


def _first_undecodable_line(file: TextIO) -> int:
    line = 1
    while chunk := file.read(1 << 16):
        before, replacement, _ = chunk.partition("\ufffd")
        line += before.count("\n")
        if replacement:
            break
    return line
