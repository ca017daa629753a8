"""A load's result as a table, with notes on what its figures do not show."""

from collections.abc import Iterator
from dataclasses import astuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tokenbus_cli.bench.figures import Figures, Percentiles, Result, format_figure

HEADERS = ["tokens/s", "ratio", "req/s", "first token, ms\np50 / p90 / p99", "gap, ms\np50 / p90 / p99"]
# Above each of these, the table gets a note.
MAX_GENERATOR_CORES = 0.8
MAX_TOKENS_PER_CHUNK = 1.1
MAX_CACHED_SHARE = 0.05


def print_result(console: Console, name: str, result: Result) -> None:
    table = Table(Column("server", overflow="fold"), box=None, pad_edge=False)
    for header in HEADERS:
        table.add_column(header, justify="right", no_wrap=True)
    for server, figures in result.servers.items():
        table.add_row(
            Text(server),
            format_figure(figures.tokens_per_second),
            f"{figures.ratio:.2f}" if figures.ratio else "-",
            format_figure(figures.requests_per_second),
            _format_percentiles(figures.first_token_ms),
            _format_percentiles(figures.gap_ms),
            style="red" if figures.problems else None,
        )
    heading = Text.assemble((name, "bold cyan"), ": ", "; ".join(result.load.describe()))
    console.print(heading, table)
    for server, figures in result.servers.items():
        for note, style in _notes(figures):
            console.print(Text(f"{server}: {note}", style), soft_wrap=True)
    console.print()


def _format_percentiles(percentiles: Percentiles | None) -> str:
    if percentiles is None:
        return "-"
    return " / ".join(map(format_figure, astuple(percentiles)))


def _notes(figures: Figures) -> Iterator[tuple[str, str]]:
    """Each note with its style."""
    if figures.problems:
        sent = figures.answered + figures.failed + figures.wrong_length
        yield (
            f"of {sent:,} requests, {figures.failed:,} failed and {figures.wrong_length:,} had the wrong length",
            "red",
        )
        for problem, count in figures.problems.items():
            yield f"  {count:,} x {problem}", "red"
    if figures.without_usage:
        yield f"{figures.without_usage:,} replies had no usage, so each of their pieces counts as one token", "yellow"
    if figures.generator_cores > MAX_GENERATOR_CORES:
        yield f"the load generator used {figures.generator_cores:.0%} of a core, and may be the limit", "yellow"
    if figures.ended_early:
        share = f"{figures.ended_early:,} of {figures.answered:,}"
        yield f"{share} replies ended early, and count as far as they went", "dim"
    if figures.tokens > MAX_TOKENS_PER_CHUNK * figures.pieces:
        yield f"gaps are between pieces of {figures.tokens / figures.pieces:.1f} tokens on average", "dim"
    cached_share = figures.cached_tokens / figures.prompt_tokens if figures.prompt_tokens else 0
    if cached_share > MAX_CACHED_SHARE:
        yield f"{cached_share:.0%} of the prompts' tokens came from its cache", "dim"
