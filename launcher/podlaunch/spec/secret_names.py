"""Tells secrets by their names, where a job does not list them as such."""

import re
from typing import Any

_TOKEN = r"(?<!EOS_)(?<!BOS_)(?<!PAD_)TOKEN(?!S|IZER|_ID)"  # but not a tokenizer's
_NAME = rf"[\w-]*(?:{_TOKEN}|SECRET|PASSW|[_-]KEY\b|ACCESS_KEY|CREDENTIAL|WEBHOOK)[\w-]*"
_LEFT_OUT = "***"


def is_secret(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name, re.IGNORECASE))


def masked(value: Any, name: str = "") -> Any:
    """Of a job's fields, for a page that is passed on."""
    if isinstance(value, dict):
        return {key: each if key == "secrets" else masked(each, key) for key, each in value.items()}
    if isinstance(value, list):
        flags = [each if isinstance(each, str) and each.startswith("-") else "" for each in value]
        return [masked(each, flag) for each, flag in zip(value, ["", *flags], strict=False)]
    if not isinstance(value, str):
        return value
    in_line = re.sub(rf"(?i)(?<![\w-])({_NAME}=|-{_NAME} +)\S+", rf"\1{_LEFT_OUT}", value[:10_000])
    return _LEFT_OUT if is_secret(name) else re.sub(r"(?<=://)[^/\s]+@", f"{_LEFT_OUT}@", in_line)
