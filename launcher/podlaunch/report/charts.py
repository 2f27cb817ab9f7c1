"""Computes the coordinates of line charts for an SVG of a fixed size."""

import math
from dataclasses import dataclass

from podlaunch.report.curves import Points, thinned

WIDTH, HEIGHT = 460, 240
LEFT, RIGHT, TOP, BOTTOM = 54, WIDTH - 16, 10, HEIGHT - 26
_MAX_POINTS = 400


@dataclass(frozen=True)
class Line:
    run: int
    is_evaluation: bool
    points: list[tuple[float, float, str]]  # x, y and the tooltip


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, curves: list[tuple[int, bool, Points]], from_zero: bool) -> Chart | None:
    """Lay out a chart, or return None if it has no points.

    Each curve is its run's index, whether it shows evaluations, and its points.
    """
    shown = [(run, is_evaluation, thinned(points, _MAX_POINTS)) for run, is_evaluation, points in curves if points]
    if not shown:
        return None
    steps, values = zip(*(point for *_, points in shown for point in points), strict=True)
    x_ticks = _ticks(min(0, *steps), max(steps), min_gap=1)
    y_ticks = _ticks(min(0, *values) if from_zero else min(values), max(values))

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    lines = [
        Line(run, is_evaluation, [(x_of(step), y_of(value), f"step {step:,}: {value:.4g}") for step, value in points])
        for run, is_evaluation, points in shown
    ]
    return Chart(
        title, lines, [(x_of(tick), _label(tick)) for tick in x_ticks], [(y_of(tick), _label(tick)) for tick in y_ticks]
    )


def _ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Return evenly spaced round values that cover `low` to `high`."""
    rough = max((high - low) / 5, abs(high) / 1000, min_gap, 1e-12)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    first = math.floor(low / gap)
    return [gap * count for count in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


def _label(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e10:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"
