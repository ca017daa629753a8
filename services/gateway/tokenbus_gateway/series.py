"""The counts behind the metrics of models and tenants, and their text in Prometheus's format.

They are plain numbers and not prometheus_client's objects. Those take two locks for each observation, and their text
for a thousand tenants would stall every stream during a scrape.
"""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

LATENCY_BUCKETS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]  # seconds
BUCKET_NAMES = [*(str(float(bound)) for bound in LATENCY_BUCKETS), "+Inf"]
LATENCIES = {
    "time_to_first_token": "From a request's arrival to its first token.",
    "inter_token_latency": "Between two tokens of a reply.",
    "queue_time": "From reaching the scheduler to starting on a worker.",
}

Sample = tuple[str, str, float]  # the suffix of the name, the text of the labels, and the value


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(BUCKET_NAMES)  # not cumulative
        self.seconds = 0.0

    def samples(self, labels: str) -> Iterator[Sample]:
        for name, count in zip(BUCKET_NAMES, itertools.accumulate(self.counts), strict=True):
            yield "_bucket", f'{labels},le="{name}"'.removeprefix(","), count
        yield "_count", labels, sum(self.counts)
        yield "_sum", labels, self.seconds


class Latency:
    """One tenant's sum and count of a latency. The buckets are in histograms that tenants share."""

    def __init__(self, histograms: list[Histogram]) -> None:
        self._count = 0
        self._seconds = 0.0
        self._histograms = histograms

    def observe(self, seconds: float, count: int = 1) -> None:
        """Record `count` equal intervals that took `seconds` together."""
        self._count += count
        self._seconds += seconds
        bucket = bisect_left(LATENCY_BUCKETS, seconds / count)
        for histogram in self._histograms:
            histogram.counts[bucket] += count
            histogram.seconds += seconds

    def samples(self, labels: str) -> Iterator[Sample]:
        yield "_count", labels, self._count
        yield "_sum", labels, self._seconds


@dataclass
class TenantSeries:
    """What one tenant has used of one model."""

    time_to_first_token: Latency
    inter_token_latency: Latency
    queue_time: Latency
    outcomes: Counter[str] = field(default_factory=Counter)
    num_open_requests: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0


def format_label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{escaped}"'


def format_family(name: str, kind: str, description: str, samples: Iterable[Sample]) -> str:
    name = f"tokenbus_{name}"
    lines = [f"# HELP {name} {description}\n", f"# TYPE {name} {kind}\n"]
    for suffix, labels, value in samples:
        braces = f"{{{labels}}}" if labels else ""
        lines.append(f"{name}{suffix}{braces} {float(value)}\n")
    return "".join(lines)
