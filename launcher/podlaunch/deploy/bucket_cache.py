"""Downloads a job's model and data from buckets to this machine, for the checks that come before a run."""

import math
from typing import Any

from podlaunch.deploy import bundles, links
from podlaunch.progress import Report
from podlaunch_payload.locations import is_run, is_url
from podlaunch_payload.train.recipe import Data, Recipe
from podlaunch_payload.yamlfile import KeyPath

CHECKED_BYTES = 200_000_000


class TooLargeError(Exception):
    """The data is larger than the caller allows. The message is its URL."""


def of_model(location: str, profile: str, report: Report) -> str:
    """Return a folder with the files except the weights of a model in a bucket, or of an earlier run's model.

    Other locations are returned as given.
    """
    if is_run(location):
        return str(links.small_files_folder(location))
    if not is_url(location):
        return location
    from podlaunch_payload.train.tasks.fetch import COMPANIONS

    bundle = bundles.of_url("train.model", location, profile)
    entries = [entry for entry in bundle.entries if entry.path.endswith(COMPANIONS)]
    return str(bundles.copy_here("train.model", bundle, entries, profile, report))


def of_data(name: str, location: Any, profile: str, report: Report, most_bytes: float = math.inf) -> Any:
    """Download a data file, folder or glob, and return its path. Anything but a bucket's URL is returned as given."""
    if not isinstance(location, str) or not is_url(location):
        return location
    bundle = bundles.of_data(name, location, profile)
    if sum(entry.size for entry in bundle.entries) > most_bytes:
        raise TooLargeError(location)
    return str(bundles.copy_here(name, bundle, bundle.entries, profile, report))


def of_source(data: Data, keys: KeyPath, profile: str, report: Report, most_bytes: float = math.inf) -> Data:
    """Return the source that a job has at `keys`, with local copies in place of its buckets' URLs."""
    name = ".".join(map(str, keys))
    locations = {
        "path": of_data(name, data.path, profile, report, most_bytes),
        "eval": of_data(f"{name}.eval", data.eval, profile, report, most_bytes),
    }
    return data.model_copy(update=locations)


def of_recipe(recipe: Recipe, profile: str, report: Report) -> Recipe:
    """Return the recipe with local copies in place of its buckets' URLs."""
    pairs = zip(recipe.mixture, recipe.mixture_keys, strict=True)
    sources = [of_source(data, keys, profile, report) for data, keys in pairs]
    return recipe.with_mixture(sources).model_copy(update={"model": of_model(recipe.model, profile, report)})
