"""Reads `.txt` files. Each line is a row, as in `datasets`, unless the file holds JSON or a table."""

import re
from collections.abc import Iterator
from pathlib import Path

from podlaunch_payload.train.data.formats import delimited, jsonfile
from podlaunch_payload.train.data.formats.base import Options, Record, lines, open_data


def read(path: Path, options: Options) -> Iterator[Record]:
    head = delimited.first_lines(path, options)
    # Excel saves tables as .txt, and Notepad adds that extension to any file.
    if re.match(r'\s*\[?\s*\{\s*"', "".join(head)):
        yield from jsonfile.read(path, options)
    elif any(_is_header(line, options) for line in head[:5]):
        yield from delimited.read(path, options)
    else:
        with open_data(path, options) as file:
            for number, line in enumerate(lines(file, path), 1):
                if line.strip():
                    yield Record(f"{path}:{number}", {"text": line.removesuffix("\n")})


def _is_header(line: str, options: Options) -> bool:
    splits = [delimited.split(line, "\t")]
    # Prose has commas and semicolons too, so the word "text" between those does not make a header.
    splits += ([cell for cell in delimited.split(line, mark) if cell.strip().lower() != "text"] for mark in ",;")
    return any(len(cells) > 1 and options.is_header(cells) for cells in splits)
