"""A load's result as a table, with notes on what its figures do not show."""

from collections.abc import Iterator
from dataclasses import astuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tokenbus_cli.bench.figures import Figures, Percentiles, Result, short

BUSY_CORES = 0.8
HEADERS = "tokens/s", "ratio", "req/s", "first token, ms\np50 / p90 / p99", "gap, ms\np50 / p90 / p99"


def print_result(console: Console, name: str, result: Result) -> None:
    table = Table(Column("server", overflow="fold"), box=None, pad_edge=False)
    for header in HEADERS:
        table.add_column(header, justify="right", no_wrap=True)
    for server, each in result.servers.items():
        speeds = short(each.tokens_per_second), f"{each.ratio:.2f}" if each.ratio else "-"
        waits = _spread(each.first_token_ms), _spread(each.gap_ms)
        style = "red" if each.problems else None
        table.add_row(Text(server), *speeds, short(each.requests_per_second), *waits, style=style)
    console.print(Text.assemble((name, "bold cyan"), ": ", "; ".join(result.load.describe())), table)
    for server, each in result.servers.items():
        for note, style in _notes(each):
            console.print(Text(f"{server}: {note}", style), soft_wrap=True)
    console.print()


def _spread(waits: Percentiles | None) -> str:
    return " / ".join(map(short, astuple(waits))) if waits else "-"


def _notes(each: Figures) -> Iterator[tuple[str, str]]:
    if each.problems:
        sent = each.answered + each.failed + each.wrong_length
        yield f"of {sent:,} requests, {each.failed:,} failed and {each.wrong_length:,} had the wrong length", "red"
        yield from ((f"  {count:,} x {problem}", "red") for problem, count in each.problems.items())
    if each.without_usage:
        yield f"{each.without_usage:,} replies had no usage, so each of their pieces counts as one token", "yellow"
    if each.generator_cores > BUSY_CORES:
        yield f"the load generator used {each.generator_cores:.0%} of a core, and may be the limit", "yellow"
    if each.ended_early:
        yield f"{each.ended_early:,} of {each.answered:,} replies ended early, and count as far as they went", "dim"
    if each.tokens > 1.1 * each.pieces:
        yield f"gaps are between pieces of {each.tokens / each.pieces:.1f} tokens on average", "dim"
    if each.cached_tokens > 0.05 * each.prompt_tokens > 0:
        yield f"{each.cached_tokens / each.prompt_tokens:.0%} of the prompts' tokens came from its cache", "dim"
