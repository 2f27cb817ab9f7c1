"""One HTML page that needs nothing else, and runs no script."""

import time
from pathlib import Path

import jinja2

from podlaunch.progress import duration_text
from podlaunch.report import charts
from podlaunch.report.curves import STEP_RATE, TOKEN_RATE
from podlaunch.report.report_data import Story


def render(stories: list[Story]) -> str:
    # Stages train on different losses and at different rates, so each has its own charts.
    stages = sorted({stage for story in stories for stage, series in story.stages.items() if any(series.values())})
    drawn = [
        chart for stage in stages for chart in _charts_of(stories, stage, f", stage {stage}" if stages != [1] else "")
    ]
    templates = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"duration": duration_text, "moment": _moment}
    page = templates.from_string(Path(__file__).with_name("page.html").read_text())
    return page.render(stories=stories, charts=list(filter(None, drawn)), frame=charts)


def _charts_of(stories: list[Story], stage: int, suffix: str) -> list[charts.Chart | None]:
    def chart(title: str, *names: str, from_zero: bool = True) -> charts.Chart | None:
        curves = [
            (run, name == "eval_loss", story.stages.get(stage, {}).get(name, []))
            for run, story in enumerate(stories)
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
