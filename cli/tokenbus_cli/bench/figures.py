"""What the rounds of a load come to."""

from array import array
from collections import Counter
from dataclasses import dataclass
from statistics import median

import numpy as np

from tokenbus_cli.bench.load import Load
from tokenbus_cli.bench.run import Run


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Figures:
    """One server's. Speeds are medians over the rounds; percentiles and counts are over all of them together."""

    tokens_per_second: float
    tokens_per_second_by_round: list[float]
    requests_per_second: float
    ratio: float | None  # to the first server, over the rounds in which neither had a bad reply
    first_token_ms: Percentiles | None
    gap_ms: Percentiles | None
    answered: int
    failed: int
    wrong_length: int
    ended_early: int
    without_usage: int
    tokens: int
    pieces: int
    prompt_tokens: int
    cached_tokens: int
    generator_cores: float
    problems: dict[str, int]


@dataclass(frozen=True)
class Result:
    load: Load
    servers: dict[str, Figures]


def summarize(load: Load, runs: dict[str, list[Run]]) -> Result:
    first = next(iter(runs.values()))
    return Result(load, {name: _figures(each, first) for name, each in runs.items()})


def _figures(runs: list[Run], first: list[Run]) -> Figures:
    clean = [(run, other) for run, other in zip(runs, first, strict=True) if not run.problems and not other.problems]
    ratios = [run.tokens_per_second / other.tokens_per_second for run, other in clean if other.tokens]
    speeds = [run.tokens_per_second for run in runs]
    return Figures(
        tokens_per_second=median(speeds),
        tokens_per_second_by_round=speeds,
        requests_per_second=median(run.requests_per_second for run in runs),
        ratio=median(ratios) if ratios else None,
        first_token_ms=_percentiles([run.first_token_seconds for run in runs]),
        gap_ms=_percentiles([run.gap_seconds for run in runs]),
        answered=sum(run.answered for run in runs),
        failed=sum(run.failed for run in runs),
        wrong_length=sum(run.wrong_length for run in runs),
        ended_early=sum(run.ended_early for run in runs),
        without_usage=sum(run.without_usage for run in runs),
        tokens=sum(run.tokens for run in runs),
        pieces=sum(run.answered + len(run.gap_seconds) for run in runs),
        prompt_tokens=sum(run.prompt_tokens for run in runs),
        cached_tokens=sum(run.cached_tokens for run in runs),
        generator_cores=sum(run.cpu_seconds for run in runs) / sum(run.seconds for run in runs),
        problems=dict(sum((run.problems for run in runs), Counter[str]()).most_common()),
    )


def _percentiles(rounds: "list[array[float]]") -> Percentiles | None:
    seconds = np.concatenate([np.asarray(each) for each in rounds])
    if not seconds.size:
        return None
    return Percentiles(*(1000 * float(each) for each in np.percentile(seconds, [50, 90, 99], overwrite_input=True)))


def short(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
