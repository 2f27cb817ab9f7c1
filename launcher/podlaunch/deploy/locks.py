"""Lock files: requirements pinned to versions, each with its hashes."""

import functools
import re
import urllib.parse
from dataclasses import dataclass

from packaging.markers import Marker
from packaging.utils import canonicalize_name

_URL = re.compile(
    r"(?:(?P<name>[\w.-]+)\s*(?:\[[^\]]*\])?\s*@\s*)?(?P<url>(?:[a-z][a-z0-9+]*:/|\$\{).*)", re.IGNORECASE
)


@dataclass(frozen=True)
class Pin:
    """One requirement, with its environment marker and its `--hash` options."""

    requirement: str  # `name==1.0` or `name @ url`; until it is locked, also a URL alone
    marker: str = ""
    hashes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Return the package's name. For a URL alone this is a guess, since only a build can tell."""
        start = self.requirement
        if self.url == start:
            file = split_revision(start.partition("#")[0].partition("?")[0])[0].rstrip("/").rpartition("/")[2]
            start = fragment(start).get("egg") or re.sub(r"-\d.*|\.(git|zip|tar.*)$", "", file)
        return canonicalize_name(re.split(r"[^\w.-]", start)[0])

    @property
    def url(self) -> str:
        match = _URL.fullmatch(self.requirement)
        return match["url"] if match else ""

    @property
    def is_source_url(self) -> bool:
        """Return whether the requirement is a repository or an archive that must be built."""
        return bool(self.url) and not re.search(r"\.whl($|[#?])", self.url)

    @property
    def version(self) -> str:
        return "" if self.url else self.requirement.partition("==")[2].strip()

    @property
    def constraint(self) -> str:
        return f"{self.requirement} ; {self.marker}" if self.marker else self.requirement

    def __str__(self) -> str:
        return " \\\n    ".join([self.constraint, *self.hashes])


def fragment(url: str) -> dict[str, str]:
    """Return the settings after a URL's `#`, such as `egg` and `subdirectory`."""
    return dict(urllib.parse.parse_qsl(url.partition("#")[2]))


def split_revision(url: str) -> tuple[str, str]:
    """Split a repository's URL from the revision after its `@`. An `@` before the host ends a user name, and stays."""
    match = re.fullmatch(r"((?:[^/]*//)?[^/]*/.*)@([^@]*)", url)
    return (match[1], match[2]) if match else (url, "")


def logical_lines(text: str) -> list[tuple[int, str]]:
    """Return a requirements file's lines with their numbers.

    As in pip, continuation lines are joined first, and then comments are dropped.
    """
    lines: list[tuple[int, str]] = []
    continues = False
    for number, raw in enumerate(text.splitlines(), 1):
        line = "" if raw.lstrip().startswith("#") else raw.rstrip()
        first, start = lines.pop() if continues else (number, "")
        lines.append((first, start + line.removesuffix("\\")))
        continues = line.endswith("\\")
    uncommented = ((number, re.sub(r"(^|\s)#.*", "", line).strip()) for number, line in lines)
    return [(number, line) for number, line in uncommented if line]


def parse_line(line: str) -> Pin:
    head, *hashes = re.split(r"\s+--hash[= ]", line)
    requirement, *marker = re.split(r"\s+;\s*|;\s+" if "://" in head else r"\s*;\s*", head, maxsplit=1)
    return Pin(requirement, "".join(marker), tuple(f"--hash={digest.strip()}" for digest in hashes))


def parse(lock: str) -> list[Pin]:
    return list(_parse(lock))


@functools.lru_cache(maxsize=16)  # a lock has thousands of lines, and a plan reads it several times for each stack
def _parse(lock: str) -> tuple[Pin, ...]:
    return tuple(parse_line(line) for _, line in logical_lines(lock) if not line.startswith("-"))


def options(lock: str) -> list[str]:
    """Return a lock's option lines, such as those that name an index."""
    return [line for _, line in logical_lines(lock) if line.startswith("-")]


def with_options(lines: list[str], lock: str) -> str:
    """Return a lock with option lines before it."""
    return "".join(f"{line}\n" for line in lines) + lock


def render(pins: list[Pin]) -> str:
    return "".join(f"{pin}\n" for pin in pins)


def for_host(pins: list[Pin], python: str, platform: str) -> list[Pin]:
    """Return the pins whose markers hold for a Python version on a platform such as linux-x86_64."""
    system, _, machine = platform.partition("-")
    host = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    host |= {"sys_platform": system, "platform_system": system.capitalize()}
    return [pin for pin in pins if not pin.marker or Marker(pin.marker).evaluate(host)]


def exactly(lock: str) -> str:
    """Replace `==` with `===` in a lock.

    `==1.0` also admits a `1.0+other` that some source happens to offer, whose hash would then fail.
    """
    return re.sub(r"(?m)^([\w.-]+)==(?!=)", r"\1===", lock)


def extend(base: list[Pin], resolved: list[Pin]) -> list[Pin]:
    """Merge a base lock with what was resolved on top of it. A pin that both have keeps the base's hashes."""
    trusted = {(pin.name, pin.version): pin.hashes for pin in base if pin.hashes}
    added = [Pin(pin.requirement, pin.marker, trusted.get((pin.name, pin.version), pin.hashes)) for pin in resolved]
    names = {pin.name for pin in added}
    return sorted([pin for pin in base if pin.name not in names] + added, key=lambda pin: pin.name)
