"""The figures of a load, summed up over its rounds. Their field names are the keys of `--json`."""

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
    """One server's figures. Speeds are medians over the rounds; percentiles and counts are over all rounds."""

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

    @property
    def num_bad_replies(self) -> int:
        return sum(figures.failed + figures.wrong_length for figures in self.servers.values())


def summarize(load: Load, runs: dict[str, list[Run]]) -> Result:
    """`runs` has each server's rounds. The first server is the baseline of the ratios."""
    baseline = next(iter(runs.values()))
    return Result(load, {server: _figures(rounds, baseline) for server, rounds in runs.items()})


def _figures(runs: list[Run], baseline: list[Run]) -> Figures:
    speeds = [run.tokens_per_second for run in runs]
    problems = sum((run.problems for run in runs), Counter[str]())
    return Figures(
        tokens_per_second=median(speeds),
        tokens_per_second_by_round=speeds,
        requests_per_second=median(run.requests_per_second for run in runs),
        ratio=_median_ratio(runs, baseline),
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
        problems=dict(problems.most_common()),
    )


def _median_ratio(runs: list[Run], baseline: list[Run]) -> float | None:
    ratios = []
    for run, baseline_run in zip(runs, baseline, strict=True):
        is_clean = not run.problems and not baseline_run.problems
        if is_clean and baseline_run.tokens:
            ratios.append(run.tokens_per_second / baseline_run.tokens_per_second)
    return median(ratios) if ratios else None


def _percentiles(seconds_by_round: "list[array[float]]") -> Percentiles | None:
    """In milliseconds, over all rounds together."""
    seconds = np.concatenate([np.asarray(values) for values in seconds_by_round])
    if not seconds.size:
        return None
    p50, p90, p99 = np.percentile(seconds, [50, 90, 99], overwrite_input=True).tolist()
    return Percentiles(1000 * p50, 1000 * p90, 1000 * p99)


def format_figure(value: float) -> str:
    """Three significant digits, or all the digits before the point."""
    if value >= 99.95:
        return f"{value:,.0f}"
    if value >= 9.995:
        return f"{value:.1f}"
    return f"{value:.2f}"
