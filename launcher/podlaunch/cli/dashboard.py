"""Draws a run for a terminal of any size. A job's output is wrapped in `Text`, so rich reads no markup in it."""

import collections
import itertools
from collections.abc import Sequence

from rich.text import Text

from podlaunch.api import HostView, Overview
from podlaunch.cli.host_output import plain
from podlaunch.progress import duration_text

_STATES = {
    "starting": ("○", "cyan"),
    "running": ("●", "green"),
    "recovering": ("○", "yellow"),
    "collecting": ("●", "cyan"),
    "succeeded": ("✓", "green"),
    "stopped": ("■", "yellow"),
    "failed": ("✗", "red"),
    "unreachable": ("?", "yellow"),
}
_OTHER_STATE = ("!", "red")
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # of a Braille cell, by column and row
_MIN_LOG_ROWS, _MAX_LOG_ROWS, _MAX_WIDTH = 3, 12, 120
_MIN_SMALL_CHART_WIDTH, _SMALL_CHART_ROWS = 26, 3
_GIB = 2**30


def draw(run: Overview, activities: Sequence[str], log: Sequence[str], width: int, height: int) -> list[Text]:
    """Return the lines of the live view. `activities` are the transfers and installations in progress."""
    inner = min(width, _MAX_WIDTH)
    top = [_heading(run), *_figures(run, inner), *(Text(f"  {line}", "cyan") for line in map(_one_line, activities))]
    hosts = _hosts(run.hosts, inner, max(1, height - len(top) - _MIN_LOG_ROWS - 7))
    spare = height - len(top) - len(hosts) - _MIN_LOG_ROWS - 2
    above = [Text("─" * inner, "dim"), *top, *_charts(run, inner, spare), *hosts]
    room = min(_MAX_LOG_ROWS, height - len(above) - 1)
    tail = [Text("─" * inner, "dim"), *(Text(_one_line(line)) for line in log[-room:])] if log and room > 0 else []
    lines = [*above, *tail][:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def summary(run: Overview) -> str:
    """Return the run's state and figures as one plain line."""
    return ", ".join([f"{run.name}: {run.state}", *(f"{label} {value}".strip() for label, value in _facts(run))])


def _one_line(text: str) -> str:
    return " ".join(plain(text[:2000]).expandtabs(4).splitlines())


def _heading(run: Overview) -> Text:
    mark, colour = _STATES[run.state]
    attempt = f", attempt {run.attempt}" if run.attempt > 1 else ""
    phase = f"  {_one_line(run.phase)}" if run.phase else ""
    state = (f"{mark} {run.state}", f"bold {colour}")
    return Text.assemble(state, "  ", (run.name, "bold"), f" on {run.stack}{attempt}", (phase, "cyan"))


def _facts(run: Overview) -> list[tuple[str, str]]:
    """Return the label and value of each figure that is known."""
    of = f"/{run.max_steps:,}" if run.max_steps else ""
    no_checkpoint = "none yet" if run.step else None
    facts = {
        "stage": run.stage if run.stage > 1 else None,
        "step": f"{run.step:,}{of}" if run.step else None,
        "ETA": duration_text(run.seconds_left) if run.seconds_left else None,
        "loss": None if run.loss is None else f"{run.loss:.4g}",
        **{label: f"{points[-1][1]:.3g}" for label, points in run.metrics.items()},
        "tokens/s": f"{run.tokens_per_second:,.0f}" if run.tokens_per_second else None,
        "cost": f"${run.cost:,.2f}" if run.cost else None,
        "checkpoint": no_checkpoint if run.checkpoint is None else f"{run.checkpoint:,}",
    }
    return [(label, str(value)) for label, value in facts.items() if value]


def _figures(run: Overview, width: int) -> list[Text]:
    """Return the lines with the run's figures, and a progress bar if the number of steps is known."""
    lines = _flow([Text.assemble((f"{label} ", "dim"), (value, "bold")) for label, value in _facts(run)], width, "   ")
    if run.max_steps and run.max_steps > 0:
        share = min(1, run.step / run.max_steps)
        done = round((width - 5) * share)
        lines.append(Text.assemble(("━" * done, "green"), ("╌" * (width - 5 - done), "dim"), f"{share:5.0%}"))
    return lines


def _flow(cells: list[Text], width: int, gap: str) -> list[Text]:
    """Lay cells out from left to right, starting a new line when `width` is reached."""
    lines: list[Text] = []
    for cell in cells:
        if lines and lines[-1].cell_len + len(gap) + cell.cell_len <= width:
            lines[-1].append(gap).append(cell)
        else:
            lines.append(Text().append(cell))
    return lines


def _charts(run: Overview, width: int, rows: int) -> list[Text]:
    """Draw the loss in up to `rows` rows. If the job logs other metrics, draw as many small charts as fit."""
    if rows < 3 or len(run.losses) < 2:
        return []
    others = {label: points for label, points in run.metrics.items() if len(points) > 1}
    if not others or rows <= _SMALL_CHART_ROWS:
        return _curve(run.losses, width, min(6, rows))
    curves = [*others.items()]
    curves.insert(1, ("loss", run.losses))  # the first of the others says more: GRPO's loss stays near zero
    across = min(len(curves), max(1, width // _MIN_SMALL_CHART_WIDTH))
    each = width // across - 1
    lines: list[Text] = []
    for start in range(0, len(curves), across)[: rows // (_SMALL_CHART_ROWS + 1)]:
        charts = [
            [Text(f"{'':9}{label}".ljust(each), "dim"), *_curve(points, each, _SMALL_CHART_ROWS)]
            for label, points in curves[start : start + across]
        ]
        lines += (Text(" ").join(parts) for parts in zip(*charts, strict=True))
    return lines


def _curve(points: list[tuple[int, float]], width: int, rows: int) -> list[Text]:
    """Draw a curve with Braille characters, each of which has 2 x 4 dots."""
    values = [value for _, value in points]
    low, high, columns = min(values), max(values), max(1, width - 9)
    cells = [[0x2800] * columns for _ in range(rows)]

    def depth_at(x: int) -> int:
        at, part = divmod(x * (len(values) - 1) / max(1, 2 * columns - 1), 1)
        value = values[int(at)] * (1 - part) + values[min(int(at) + 1, len(values) - 1)] * part
        return round((high - value) / (high - low or 1) * (4 * rows - 1))

    depths = [min(4 * rows - 1, max(0, depth_at(x))) for x in range(2 * columns)]
    # Each column is filled from its neighbour's height to its own, so that a steep curve has no gaps.
    for x, (before, depth) in enumerate(itertools.pairwise([depths[0], *depths])):
        for y in range(min(before + 1, depth), max(before - 1, depth) + 1):
            cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    labels = [_axis_label(high), *[""] * (rows - 2), _axis_label(low)]
    return [
        Text.assemble((f"{label:>7} │", "dim"), ("".join(map(chr, row)), "blue"))
        for label, row in zip(labels, cells, strict=True)
    ]


def _axis_label(value: float) -> str:
    """Return a value in at most seven characters, with as many digits as fit."""
    return next(text for digits in (3, 2, 1) if len(text := f"{value:.{digits}g}") <= 7)


def _hosts(hosts: list[HostView], width: int, max_rows: int) -> list[Text]:
    """Draw the hosts' states and memory, in as much detail as fits in `max_rows`."""
    digits = len(str(len(hosts) - 1))

    def cell(host: HostView, words: str, size: int) -> Text:
        return Text.assemble(
            (f"{host.worker:>{digits}}", "dim"), _STATES.get(host.state, _OTHER_STATE), f" {words}".ljust(size)
        )

    def amount(host: HostView) -> str:
        used, total = (host.memory_used or 0) / _GIB, (host.memory_total or 0) / _GIB
        return f"{used:.1f}/{total:.0f} GiB" if total else host.state

    if len(full := _flow([cell(host, amount(host), 15) for host in hosts], width, " ")) <= min(max_rows, 4):
        return full
    counts = collections.Counter(host.state for host in hosts)
    legend = [Text.assemble(_STATES.get(state, _OTHER_STATE), f" {count} {state}") for state, count in counts.items()]
    if (fullest := max(hosts, key=_memory_fraction)).memory_total:
        legend.append(Text(f"fullest: {fullest.worker}, {amount(fullest)}"))
    cells = [cell(host, f"{_memory_fraction(host):.0%}" if host.memory_total else "", 5) for host in hosts]
    # If not all hosts fit, those in the rarer states come first, since they are the ones to look at.
    if len(brief := _flow(cells, width, " ")) > max_rows:
        brief = _flow(
            [cells[at] for at in sorted(range(len(hosts)), key=lambda at: counts[hosts[at].state])], width, " "
        )
    return [*_flow(legend, width, "   "), *brief[:max_rows]]


def _memory_fraction(host: HostView) -> float:
    return (host.memory_used or 0) / (host.memory_total or 1)
