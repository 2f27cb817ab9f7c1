"""Rewrites the table of a job's keys in docs/jobs.md from the schema."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podlaunch import api

PAGE = Path(__file__).parents[1] / "docs/jobs.md"
_TABLE = re.compile(r"(?<=<!-- `make docs` writes this table. -->\n)(\|.*\n)*")


def _rows(section: dict[str, Any], sections: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, field in section["properties"].items():
        kinds = [field, *field.get("anyOf", ()), field.get("items", {})]
        choices = ", ".join(f"`{choice}`" for kind in kinds for choice in kind.get("enum", ()))
        default = ""
        if name in section.get("required", ()):
            default = "Required"
        elif isinstance(field.get("default"), str | int | float):
            default = f"`{field['default']}`"
        listed = f" Choices: {choices}." if choices else ""
        yield f"| `{prefix}{name}` | {default} | {field['description']}{listed} |\n"
        for inner in (kind["$ref"].rpartition("/")[2] for kind in kinds if "$ref" in kind):
            yield from _rows(sections[inner], sections, f"{prefix}{name}.")


def with_table(page: str) -> str:
    """Return the page with its table of keys written from the current schema."""
    schema = api.job_schema()
    table = "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(_rows(schema, schema["$defs"], ""))
    return _TABLE.sub(lambda _: table, page, count=1)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
