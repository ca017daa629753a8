"""The results as a picture: a row for each load, and a panel for each kind of figure."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tokenbus_cli.bench.figures import Figures, Percentiles, Result, short

INK, FAINT, GRID, ALARM = "#1f2937", "#6b7280", "#e5e7eb", "#dc2626"
BASELINE = "#9ca3af"
COLOURS = ["#2563eb", "#f59e0b", "#059669", "#9333ea", "#0891b2", "#db2777", "#65a30d"]
STYLE: dict[Any, Any] = {"font.size": 10, "text.color": INK, "text.parse_math": False, "xtick.labelcolor": FAINT}
ROW = 0.74  # the share of a load's row that its servers fill

Mark = tuple[float, str, Figures]  # a server's height in its load's row, and its colour


def write_plot(path: Path, results: dict[str, Result], title: str | None) -> None:
    servers = list(next(iter(results.values())).servers)
    colours = dict(zip(servers, [BASELINE, *COLOURS] if len(servers) > 1 else COLOURS, strict=False))
    marks = list(_marks(results, colours))
    with matplotlib.rc_context(STYLE):
        height = 1.5 + 0.45 * bool(title) + len(results) * max(0.75, 0.2 + 0.27 * len(servers))
        figure = Figure(figsize=(12, height), dpi=150, layout=ConstrainedLayoutEngine(h_pad=0.11, w_pad=0.13))
        speed, first, gaps = panels = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
        for panel in panels:
            panel.spines[:].set_visible(False)
            panel.tick_params(length=0, labelsize=9)
            panel.grid(axis="x", color=GRID)
            panel.set(axisbelow=True, yticks=[], ylim=(len(results) - 0.5, -0.5))
        _name_loads(speed, results)
        _draw_speeds(speed, marks, len(servers))
        _draw_waits(first, "Time to first token, ms", marks, lambda each: each.first_token_ms)
        _draw_waits(gaps, "Gap between tokens, ms", marks, lambda each: each.gap_ms)
        keys = [Patch(color=colour, label=server) for server, colour in colours.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=min(4, len(keys)), frameon=False, fontsize=11)
        if title:
            figure.suptitle(title, fontsize=13, fontweight="bold")
        figure.savefig(path)


def _marks(results: dict[str, Result], colours: dict[str, str]) -> Iterator[Mark]:
    for row, result in enumerate(results.values()):
        for place, (server, figures) in enumerate(result.servers.items()):
            yield row + ROW * ((place + 0.5) / len(colours) - 0.5), colours[server], figures


def _name_loads(panel: Axes, results: dict[str, Result]) -> None:
    for row, (name, result) in enumerate(results.items()):
        for text, lift, side, size, colour, weight in [
            (name, 4, "bottom", 11, INK, "bold"),
            ("\n".join(result.load.describe()), 3, "top", 8, FAINT, "normal"),
        ]:
            font = {"size": size, "color": colour, "weight": weight, "ha": "right", "va": side}
            at = ("axes fraction", "data")
            panel.annotate(text, (0, row), (-10, lift), at, "offset points").set(**font)


def _head(panel: Axes, title: str, hint: str) -> None:
    panel.set_title(title, loc="left", fontsize=11, fontweight="bold", pad=18)
    panel.annotate(hint, (0, 1), (0, 5), "axes fraction", "offset points", size=8.5, color=FAINT)


def _draw_speeds(panel: Axes, marks: list[Mark], servers: int) -> None:
    _head(panel, "Output tokens per second", "higher is better")
    for y, colour, each in marks:
        panel.barh(y, each.tokens_per_second, 0.88 * ROW / servers, color=colour)
        end = (each.tokens_per_second, y)
        label = panel.annotate(short(end[0]), end, (4, 0), textcoords="offset points", va="center", size=9)
        compared = servers > 1 and colour != BASELINE
        notes = [(f"{each.ratio:.2f}\N{MULTIPLICATION SIGN}", colour)] if compared and each.ratio else []
        notes += [(f"{each.failed + each.wrong_length:,} bad replies", ALARM)] if each.problems else []
        for text, ink in notes:
            label = panel.annotate(
                text, (1, 0.5), (6, 0), label, "offset points", va="center", color=ink, weight="bold"
            )
    ends = [each.tokens_per_second * (2.2 if each.problems else 1.3) for _, _, each in marks]  # with their labels
    panel.set_xlim(0, max(ends) or 1)
    panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(FuncFormatter(_tick))


def _draw_waits(panel: Axes, title: str, marks: list[Mark], pick: Callable[[Figures], Percentiles | None]) -> None:
    _head(panel, title, "p50, p90, p99; lower is better")
    drawn = []
    for y, colour, each in marks:
        if waits := pick(each):
            p50, p90, p99 = (max(wait, 0.01) for wait in (waits.p50, waits.p90, waits.p99))  # the scale has no zero
            panel.plot([p90, p99], [y, y], color=colour, linewidth=1.2, solid_capstyle="butt")
            panel.plot([p50, p90], [y, y], color=colour, linewidth=3.5, solid_capstyle="butt")
            panel.plot(p50, y, "o", color=colour, markersize=8, markeredgecolor="white")
            drawn += [p50, p99]
    low, high = min(drawn, default=1) / 1.6, max(drawn, default=1) * 1.6
    panel.set(xscale="log", xlim=(low, high))
    steps = [1.0] if high / low > 150 else [1.0, 3.0] if high / low > 20 else [1.0, 2.0, 5.0]
    panel.xaxis.set_major_locator(LogLocator(subs=steps, numticks=6))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(FuncFormatter(_tick))


def _tick(value: float, _: int) -> str:
    return f"{value:,.9g}"
