"""Reads hostfiles, which have one host on each line: `[user@]host[:port] [slots=N] [address=PRIVATE_ADDRESS]`."""

import re
from dataclasses import dataclass
from pathlib import Path

from podlaunch.errors import InputError, nearest
from podlaunch_payload import text

_DESTINATION = re.compile(
    r"(?:(?P<user>\w[\w.@\\-]*)@)?"
    r"(?:\[(?P<bracketed>[0-9A-Fa-f:.]+(?:%\w+)?)\]|(?P<name>\w[\w.+-]*)|(?P<bare>[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]+$))"
    r"(?::(?P<port>[0-9]{1,5}))?"
)
_FORM = "Write `[user@]host[:port] [slots=N]`, one host a line."


@dataclass(frozen=True)
class Destination:
    host: str
    user: str | None = None
    port: int | None = None


@dataclass(frozen=True)
class HostLine:
    place: str  # the file and line, for error messages
    name: str
    destination: Destination
    slots: int | None
    private_address: str | None


def parse_destination(word: str) -> Destination | None:
    """Parse `[user@]host[:port]`, or return None if `word` is not of that form."""
    match = _DESTINATION.fullmatch(word)
    if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
        return None
    host = match["bracketed"] or match["name"] or match["bare"]
    return Destination(host, match["user"], int(match["port"]) if match["port"] else None)


def read_hostfile(path: Path) -> list[HostLine]:
    lines: dict[Destination, HostLine] = {}
    for number, raw in enumerate(text.read_small(path).split("\n"), 1):
        if words := re.sub(r"\s*=\s*", "=", raw.partition("#")[0]).split():
            line = _parse_line(words, f"{path}:{number}")
            if line.destination in lines:
                raise InputError(
                    f"{line.place}: {line.name} is already listed at {lines[line.destination].place}. "
                    "List it once, with slots=N for several ranks."
                )
            lines[line.destination] = line
    if not lines:
        raise InputError(f"{path} lists no host. {_FORM}")
    return list(lines.values())


def _parse_line(words: list[str], place: str) -> HostLine:
    destination = parse_destination(words[0])
    if destination is None:
        raise InputError(f"{place}: {words[0]!r:.80} is not a host, or its port is not 1 to 65535. {_FORM}")
    options: dict[str, str] = {}
    for word in words[1:]:
        key, equals, value = word.partition("=")
        key = key.lower()
        if not equals:
            raise InputError(f"{place}: unexpected {word!r:.80}. {_FORM}")
        if key not in ("slots", "address"):
            raise InputError(f"{place}: unknown option {key!r:.80}. {nearest(key, ('slots', 'address'))}")
        if key in options:
            raise InputError(f"{place}: {key} is set twice. Keep one.")
        options[key] = value
    if not re.fullmatch(r"0*[1-9][0-9]{0,3}", options.get("slots", "1")):
        raise InputError(f"{place}: slots={options['slots']:.80} is not a count. Give a whole number from 1.")
    private = parse_destination(options["address"]) if "address" in options else None
    if "address" in options and (private is None or private.user or private.port):
        raise InputError(f"{place}: address={options['address']:.80} is not an address. Give the host's private IP.")
    slots = int(options["slots"]) if "slots" in options else None
    return HostLine(place, words[0], destination, slots, private.host if private else None)
