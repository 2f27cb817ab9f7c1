"""Reward functions. Each gets a batch of completions and the rows' other fields, and returns a number for each."""

import re


def exact(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Return 1 for a completion that is the answer and nothing else."""
    return [float(words(given) == words(wanted)) for given, wanted in zip(completions, answer, strict=True)]


def overlap(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Return the share of a completion's words that the answer makes up, or 0 if the answer is not in it.

    At first the model is almost never exact, so `exact` alone would give it nothing to learn from.
    """
    return [
        len(words(wanted)) / len(words(given)) if set(words(wanted)) <= set(words(given)) else 0.0
        for given, wanted in zip(completions, answer, strict=True)
    ]


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
