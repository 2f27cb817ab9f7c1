"""Recognizes the locations that users write besides paths: the URLs of buckets, and `run:NAME`."""

import re

RUN_PREFIX = "run:"
_URL = re.compile(r"(s3|gs)://[a-z0-9][a-z0-9._-]{1,220}[a-z0-9](/(?!\.\.?(/|$))[^/\x00-\x1f\x7f]+)*")


def is_run(location: str) -> bool:
    """Return whether a location names an earlier run's model."""
    return location.startswith(RUN_PREFIX)


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("/")


def checked_url(location: str, may_be_glob: bool = False) -> str:
    """Return a bucket's URL without a closing slash, or raise ValueError.

    The error does not repeat the URL, since a signed URL holds a secret.
    """
    refused, extra = (r"\?[^/]*=", "a query") if may_be_glob else (r"[*?]", "wildcards")
    if not _URL.fullmatch(url := location.rstrip("/")) or re.search(refused, url):
        raise ValueError(f"of URLs, only s3://BUCKET/PATH and gs://BUCKET/PATH are read, without {extra}.")
    return url
