"""Copies on this machine of a job's model and data that lie in buckets, for the checks that come before a run."""

import math
from typing import Any

from podlaunch.deploy import bundles
from podlaunch.progress import Report
from podlaunch_payload.locations import is_url
from podlaunch_payload.train.recipe import Recipe

CHECKED_BYTES = 200_000_000


class TooLargeError(Exception):
    """Its message is the URL."""


def of_model(place: str, profile: str, report: Report) -> str:
    """Without its weights. What is not in a bucket is returned as it is."""
    if not is_url(place):
        return place
    from podlaunch_payload.train.tasks.fetch import COMPANIONS

    bundle = bundles.of_url("train.model", place, profile)
    entries = [entry for entry in bundle.entries if entry.path.endswith(COMPANIONS)]
    return str(bundles.copy_here("train.model", bundle, entries, profile, report))


def of_data(name: str, place: Any, profile: str, report: Report, most_bytes: float = math.inf) -> Any:
    if not isinstance(place, str) or not is_url(place):
        return place
    bundle = bundles.of_url(name, place, profile)
    if sum(entry.size for entry in bundle.entries) > most_bytes:
        raise TooLargeError(place)
    return str(bundles.copy_here(name, bundle, bundle.entries, profile, report))


def of_recipe(recipe: Recipe, profile: str, report: Report, most_bytes: float = math.inf) -> Recipe:
    data = recipe.data
    places = {
        "path": of_data("train.data", data.path, profile, report, most_bytes),
        "eval": of_data("train.data.eval", data.eval, profile, report, most_bytes),
    }
    model = of_model(recipe.model, profile, report)
    return recipe.model_copy(update={"model": model, "data": data.model_copy(update=places)})
