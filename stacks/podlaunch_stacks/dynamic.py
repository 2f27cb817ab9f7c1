"""The base of podlaunch's dynamic providers. Stack state names their classes, so none may move or be renamed."""

from typing import Any

from pulumi.dynamic import ResourceProvider

Props = dict[str, Any]


class Provider(ResourceProvider):
    serialize_as_secret_always = False  # none holds a secret


def changed(olds: Props, news: Props, *keys: str) -> list[str]:
    """Return those of `keys` whose values differ between the old and the new properties."""
    return [key for key in keys if olds.get(key) != news.get(key)]
