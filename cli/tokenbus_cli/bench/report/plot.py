"""The results as a picture: a row for each load, and a panel for each kind of figure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.text import Annotation
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tokenbus_cli.bench.figures import Figures, Percentiles, Result, format_figure

TEXT_COLOUR = "#1f2937"
FAINT_COLOUR = "#6b7280"
GRID_COLOUR = "#e5e7eb"
ERROR_COLOUR = "#dc2626"
BASELINE_COLOUR = "#9ca3af"  # of the first server, with which the others are compared
SERVER_COLOURS = ["#2563eb", "#f59e0b", "#059669", "#9333ea", "#0891b2", "#db2777", "#65a30d"]
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": TEXT_COLOUR,
    "text.parse_math": False,
    "xtick.labelcolor": FAINT_COLOUR,
}
ROW_FILL = 0.74  # the share of a load's row that its servers fill
MIN_LATENCY_MS = 0.01  # a logarithmic scale has no zero


@dataclass(frozen=True)
class _Entry:
    """One server in one load's row."""

    y: float
    colour: str
    figures: Figures


def write_plot(path: Path, results: dict[str, Result], title: str | None) -> None:
    servers = list(next(iter(results.values())).servers)
    palette = [BASELINE_COLOUR, *SERVER_COLOURS] if len(servers) > 1 else SERVER_COLOURS
    colours = dict(zip(servers, palette, strict=False))
    entries = list(_entries(results, colours))
    row_inches = max(0.75, 0.2 + 0.27 * len(servers))
    title_inches = 0.45 if title else 0
    size = (12, 1.5 + title_inches + len(results) * row_inches)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=size, dpi=150, layout=ConstrainedLayoutEngine(h_pad=0.11, w_pad=0.13))
        panels = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
        for panel in panels:
            panel.spines[:].set_visible(False)
            panel.tick_params(length=0, labelsize=9)
            panel.grid(axis="x", color=GRID_COLOUR)
            panel.set(axisbelow=True, yticks=[], ylim=(len(results) - 0.5, -0.5))
        speed_panel, first_token_panel, gap_panel = panels
        _label_loads(speed_panel, results)
        _draw_speeds(speed_panel, entries, len(servers))
        _draw_latencies(first_token_panel, "Time to first token, ms", entries, lambda figures: figures.first_token_ms)
        _draw_latencies(gap_panel, "Gap between tokens, ms", entries, lambda figures: figures.gap_ms)
        legend = [Patch(color=colour, label=server) for server, colour in colours.items()]
        figure.legend(handles=legend, loc="outside lower center", ncols=min(4, len(legend)), frameon=False, fontsize=11)
        if title:
            figure.suptitle(title, fontsize=13, fontweight="bold")
        figure.savefig(path)


def _entries(results: dict[str, Result], colours: dict[str, str]) -> Iterator[_Entry]:
    for row, result in enumerate(results.values()):
        for index, (server, figures) in enumerate(result.servers.items()):
            offset = (index + 0.5) / len(colours) - 0.5
            yield _Entry(row + ROW_FILL * offset, colours[server], figures)


def _label_loads(panel: Axes, results: dict[str, Result]) -> None:
    left_of_row: dict[str, Any] = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points", "ha": "right"}
    for row, (name, result) in enumerate(results.items()):
        description = "\n".join(result.load.describe())
        panel.annotate(name, (0, row), xytext=(-10, 4), va="bottom", size=11, weight="bold", **left_of_row)
        panel.annotate(description, (0, row), xytext=(-10, 3), va="top", size=8, color=FAINT_COLOUR, **left_of_row)


def _set_heading(panel: Axes, title: str, hint: str) -> None:
    panel.set_title(title, loc="left", fontsize=11, fontweight="bold", pad=18)
    panel.annotate(
        hint, (0, 1), xytext=(0, 5), xycoords="axes fraction", textcoords="offset points", size=8.5, color=FAINT_COLOUR
    )


def _draw_speeds(panel: Axes, entries: list[_Entry], num_servers: int) -> None:
    _set_heading(panel, "Output tokens per second", "higher is better")
    right_edge = 0.0
    for entry in entries:
        figures = entry.figures
        speed = figures.tokens_per_second
        panel.barh(entry.y, speed, height=0.88 * ROW_FILL / num_servers, color=entry.colour)
        label = panel.annotate(
            format_figure(speed), (speed, entry.y), xytext=(4, 0), textcoords="offset points", va="center", size=9
        )
        is_compared = num_servers > 1 and entry.colour != BASELINE_COLOUR
        if is_compared and figures.ratio:
            label = _append_label(panel, label, f"{figures.ratio:.2f}\N{MULTIPLICATION SIGN}", entry.colour)
        if figures.problems:
            _append_label(panel, label, f"{figures.failed + figures.wrong_length:,} bad replies", ERROR_COLOUR)
        width_with_labels = speed * (2.2 if figures.problems else 1.3)
        right_edge = max(right_edge, width_with_labels)
    panel.set_xlim(0, right_edge or 1)
    panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(FuncFormatter(_format_tick))


def _append_label(panel: Axes, label: Annotation, text: str, colour: str) -> Annotation:
    """Write the text to the right of the label."""
    return panel.annotate(
        text,
        (1, 0.5),
        xytext=(6, 0),
        xycoords=label,
        textcoords="offset points",
        va="center",
        color=colour,
        weight="bold",
    )


def _draw_latencies(
    panel: Axes, title: str, entries: list[_Entry], latency_of: Callable[[Figures], Percentiles | None]
) -> None:
    _set_heading(panel, title, "p50, p90, p99; lower is better")
    drawn = []
    for entry in entries:
        latency = latency_of(entry.figures)
        if latency is None:
            continue
        p50, p90, p99 = (max(value, MIN_LATENCY_MS) for value in (latency.p50, latency.p90, latency.p99))
        panel.plot([p90, p99], [entry.y, entry.y], color=entry.colour, linewidth=1.2, solid_capstyle="butt")
        panel.plot([p50, p90], [entry.y, entry.y], color=entry.colour, linewidth=3.5, solid_capstyle="butt")
        panel.plot(p50, entry.y, "o", color=entry.colour, markersize=8, markeredgecolor="white")
        drawn += [p50, p99]
    low = min(drawn, default=1) / 1.6
    high = max(drawn, default=1) * 1.6
    panel.set(xscale="log", xlim=(low, high))
    panel.xaxis.set_major_locator(LogLocator(subs=_ticks_per_decade(high / low), numticks=6))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(FuncFormatter(_format_tick))


def _ticks_per_decade(axis_ratio: float) -> list[float]:
    """A wider axis gets fewer ticks, so that their labels do not touch."""
    if axis_ratio > 150:
        return [1.0]
    if axis_ratio > 20:
        return [1.0, 3.0]
    return [1.0, 2.0, 5.0]


def _format_tick(value: float, _position: int) -> str:
    return f"{value:,.9g}"
