"""The metrics that are shown beside the loss, by the names that trl's trainers log them under."""

import re
from typing import NamedTuple

EVALUATION_PREFIX = "eval_"


class Metric(NamedTuple):
    title: str  # of its chart in the report
    label: str = ""  # its short name in a terminal. A metric without one is only in the report.


METRICS = {
    "reward": Metric("Reward", "reward"),
    "rewards/margins": Metric("Reward margin", "margin"),
    "rewards/accuracies": Metric("Preference accuracy", "accuracy"),
    "kl": Metric("KL from the reference model", "KL"),
    "rewards/chosen": Metric("Reward of chosen answers", "chosen"),
    "rewards/rejected": Metric("Reward of rejected answers", "rejected"),
    "completions/mean_length": Metric("Tokens in a completion"),
    "mean_token_accuracy": Metric("Token accuracy"),
}
# What an objective tries to raise. The end of a run reports these beside the loss.
GOALS = ("reward", "rewards/margins")
# The mean of one of GRPO's reward functions.
REWARD_FUNCTION = re.compile(r"rewards/(.{1,80})/mean")


def is_charted(name: str) -> bool:
    """Return whether a metric of training or of evaluation has a chart."""
    name = name.removeprefix(EVALUATION_PREFIX)
    return name in ("loss", "learning_rate") or name in METRICS or bool(REWARD_FUNCTION.fullmatch(name))


def labels() -> dict[str, str]:
    """Return the short name of each metric that a terminal shows."""
    return {name: metric.label for name, metric in METRICS.items() if metric.label}
