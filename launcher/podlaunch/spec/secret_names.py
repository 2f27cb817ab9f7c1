"""Recognises secrets by their names, for those that a job does not list under `secrets`."""

import re
from typing import Any

_TOKEN = r"(?<!EOS_)(?<!BOS_)(?<!PAD_)TOKEN(?!S|IZER|_ID)"  # EOS_TOKEN, MAX_TOKENS and the like are no secrets
_NAME = rf"[\w-]*(?:{_TOKEN}|SECRET|PASSW|[_-]KEY\b|ACCESS_KEY|CREDENTIAL|WEBHOOK)[\w-]*"
_MASK = "***"


def is_secret(name: str) -> bool:
    """Return whether the name of a variable or a flag suggests a secret."""
    return bool(re.fullmatch(_NAME, name, re.IGNORECASE))


def masked(value: Any, name: str = "") -> Any:
    """Return JSON data with likely secrets masked, for a report that may be shared. `name` is the value's key."""
    if isinstance(value, dict):
        # A job's `secrets` holds only names.
        return {key: item if key == "secrets" else masked(item, key) for key, item in value.items()}
    if isinstance(value, list):  # in a command line, a value is named by the flag before it
        flags = [item if isinstance(item, str) and item.startswith("-") else "" for item in value]
        return [masked(item, flag) for item, flag in zip(value, ["", *flags], strict=False)]
    if not isinstance(value, str):
        return value
    # Within text, mask `NAME=value`, `--name value` and the user and password of a URL.
    in_line = re.sub(rf"(?i)(?<![\w-])({_NAME}=|-{_NAME} +)\S+", rf"\1{_MASK}", value[:10_000])
    return _MASK if is_secret(name) else re.sub(r"(?<=://)[^/\s]+@", f"{_MASK}@", in_line)
