"""Replaces the fixed paths of a SkyPilot host, such as ~/sky_workdir and the task's mounts, with variables."""

import re

from podlaunch.skypilot import syntax
from podlaunch.skypilot.syntax import Quoting

WORKDIR = "~/sky_workdir"
WORKDIR_VARIABLE = "JOB_FOLDER"

# The ways in which scripts spell the home folder.
_HOME = (
    r"""(?:~[a-z]*|"\$HOME"|"\$\{HOME\}"|\$HOME|\$\{HOME\}|/root|/home/(?:[\w.-]+|\$USER|\$\{USER\}|\$\(whoami\)))"""
)
# How to write a variable so that it expands to one word, for each kind of quoting around it.
_REFERENCES = {Quoting.NONE: '"${}"', Quoting.DOUBLE: "${{{}}}", Quoting.SINGLE: "'\"${}\"'", Quoting.COMMENT: "${}"}


def pattern_of(path: str) -> re.Pattern[str]:
    """Return a pattern that matches the whole path in any of its spellings.

    A path after `HOST:` is on another machine, and does not match. The workdir matches there too, as in
    `PYTHONPATH=lib:~/sky_workdir`.
    """
    spelt = _HOME + re.escape(path[1:]) if path.startswith("~/") else re.escape(path)
    before = r"(?:(?<=:-)|(?<![\w./~}-]))" + ("" if path == WORKDIR else "(?<!:)")
    return re.compile(rf"{before}{spelt}(?![\w.-])")


def with_variables(text: str, variables: dict[str, str]) -> str:
    """Replace paths in a script with variables. `variables` maps each path to a variable's name.

    A path stays as it is where the shell would not expand a variable.
    """
    # Longest first, so that a mount inside another folder gets its own variable.
    for path in sorted(variables, key=len, reverse=True):
        quoting, edits = syntax.parse(text).quoting, []
        for match in pattern_of(path).finditer(text):
            context = quoting[match.end() - 1]
            follows_a_variable = re.search(r"""(\$\w+|[})])["']$""", text[: match.start()]) and context is Quoting.NONE
            if context in _REFERENCES and not follows_a_variable:
                edits.append((match.start(), match.end(), _REFERENCES[context].format(variables[path])))
        text = syntax.edited(text, edits)
    return text


def value_with_variables(value: str, variables: dict[str, str]) -> str | None:
    """Return a value as a shell word with its paths replaced, or None if it contains none of the paths."""
    # Always in quotes, which `shlex.quote` does not promise, so that each path is in the same kind of quoting.
    quoted = "'" + value.replace("'", "'\\''") + "'"
    moved = with_variables(quoted, variables)
    return None if moved == quoted else moved.removeprefix("''").removesuffix("''")
