"""Replaces the fixed paths of a SkyPilot host, such as ~/sky_workdir and the task's mounts, with variables."""

import re

from podlaunch.skypilot import syntax
from podlaunch.skypilot.syntax import Quoting

WORKDIR = "~/sky_workdir"
WORKDIR_VARIABLE = "JOB_FOLDER"

_HOME = (
    r"""(?:~[a-z]*|"\$HOME"|"\$\{HOME\}"|\$HOME|\$\{HOME\}|/root|/home/(?:[\w.-]+|\$USER|\$\{USER\}|\$\(whoami\)))"""
)
_REFERENCES = {Quoting.NONE: '"${}"', Quoting.DOUBLE: "${{{}}}", Quoting.SINGLE: "'\"${}\"'", Quoting.COMMENT: "${}"}


def pattern_of(path: str) -> re.Pattern[str]:
    """Matches the whole path in any of its spellings. A path after `HOST:` is another machine's, and does not match."""
    spelt = _HOME + re.escape(path[1:]) if path.startswith("~/") else re.escape(path)
    before = r"(?:(?<=:-)|(?<![\w./~}-]))" + ("" if path == WORKDIR else "(?<!:)")
    return re.compile(rf"{before}{spelt}(?![\w.-])")


def with_variables(text: str, variables: dict[str, str]) -> str:
    """`variables` has a variable's name for each path. A path stays where the shell would not expand a variable."""
    for path in sorted(variables, key=len, reverse=True):
        quoting, edits = syntax.parse(text).quoting, []
        for found in pattern_of(path).finditer(text):
            how = quoting[found.end() - 1]
            follows_a_variable = re.search(r"""(\$\w+|[})])["']$""", text[: found.start()]) and how is Quoting.NONE
            if how in _REFERENCES and not follows_a_variable:
                edits.append((found.start(), found.end(), _REFERENCES[how].format(variables[path])))
        text = syntax.edited(text, edits)
    return text


def value_with_variables(value: str, variables: dict[str, str]) -> str | None:
    """Returns a variable's value as a word for the shell, if it has any of the paths."""
    quoted = "'" + value.replace("'", "'\\''") + "'"
    moved = with_variables(quoted, variables)
    return None if moved == quoted else moved.removeprefix("''").removesuffix("''")
