"""Renders the report: one self-contained HTML page without scripts."""

import time
from pathlib import Path

import jinja2

from podlaunch.progress import duration_text
from podlaunch.report import charts
from podlaunch.report.curves import STEP_RATE, TOKEN_RATE
from podlaunch.report.report_data import RunReport


def render(reports: list[RunReport]) -> str:
    # Stages train on different losses and at different rates, so each has its own charts.
    stages = sorted({stage for report in reports for stage, series in report.stages.items() if any(series.values())})
    all_charts = [
        chart for stage in stages for chart in _charts_of(reports, stage, f", stage {stage}" if stages != [1] else "")
    ]
    templates = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"duration": duration_text, "moment": _moment}
    page = templates.from_string(Path(__file__).with_name("page.html").read_text())
    return page.render(reports=reports, charts=list(filter(None, all_charts)), frame=charts)


def _charts_of(reports: list[RunReport], stage: int, suffix: str) -> list[charts.Chart | None]:
    def chart(title: str, *names: str, from_zero: bool = True) -> charts.Chart | None:
        curves = [
            (run, name == "eval_loss", report.stages.get(stage, {}).get(name, []))
            for run, report in enumerate(reports)
            for name in names
        ]
        return charts.chart(title + suffix, curves, from_zero)

    return [
        chart("Loss", "loss", "eval_loss", from_zero=False),
        chart("Learning rate", "learning_rate"),
        chart("Tokens a second", TOKEN_RATE) or chart("Steps a second", STEP_RATE),
    ]


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(at))
