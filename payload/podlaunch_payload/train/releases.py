"""Differences between the releases of transformers, for code that runs in a script's own environment."""

from typing import Any

import transformers
from packaging.version import Version


def is_transformers_before(release: str) -> bool:
    """Return whether transformers is older than a release. A development build counts as its coming release."""
    return Version(transformers.__version__).release < Version(release).release


def loading_options(**options: Any) -> dict[str, Any]:
    """Return options of `from_pretrained` under the names that this release has for them."""
    renamed = {"dtype": "torch_dtype"} if is_transformers_before("4.56") else {}
    return {renamed.get(name, name): value for name, value in options.items()}
