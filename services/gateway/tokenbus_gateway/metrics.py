"""A gateway's Prometheus metrics. Counters and histograms cover its own requests, so they add up over gateways."""

from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tokenbus_common.protocol.control import SERVICES, ClusterStatus
from tokenbus_common.protocol.scheduling import MetricEvent

SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tokenbus_{name}", meaning, labels, registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"tokenbus_{name}_seconds", meaning, buckets=SECONDS, registry=self._registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"tokenbus_{name}", meaning, labels, registry=self._registry)

        self.requests = counter("requests", "Requests that have ended or were refused.", "outcome")
        self.generation_tokens = counter("generation_tokens", "Tokens of replies.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts of finished requests.")
        self.cached_tokens = counter("cached_prompt_tokens", "Those of them that came from the prefix cache.")
        self.recoveries = counter("recoveries", "Times that a request went on after a service was lost.")
        self._preemptions = counter("preemptions", "Times that a request gave its KV blocks back.")
        self._drafted = counter("draft_tokens", "Tokens that workers have drafted.")
        self._accepted = counter("accepted_draft_tokens", "Those of them that the model has confirmed.")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.token_gap = histogram("inter_token_latency", "Between two tokens of a reply.")
        self._queue_time = histogram("queue_time", "From reaching the scheduler to joining a worker.")
        self._open = gauge("open_requests", "Requests that this gateway holds.")
        self._members = gauge("cluster_members", "Ready processes on the bus.", "role")
        self._sequences = gauge("cluster_sequences", "Sequences in the scheduler.", "state")
        self._blocks = gauge("cluster_kv_blocks", "KV blocks of all workers.", "state")

    def note(self, notice: MetricEvent) -> None:
        if notice.event == "started":
            self._queue_time.observe(notice.queue_seconds)
        elif notice.event == "drafted":
            self._drafted.inc(notice.num_draft_tokens)
            self._accepted.inc(notice.num_accepted_tokens)
        else:
            (self._preemptions if notice.event == "preempted" else self.recoveries).inc()

    def render(self, roster: ClusterStatus, open_requests: int) -> bytes:
        self._open.set(open_requests)
        roles = Tally(member.role for member in roster.members)
        for role in SERVICES:
            self._members.labels(role).set(roles[role])
        for state in ("running", "waiting"):
            self._sequences.labels(state).set(getattr(roster, state))
        for state, count in roster.blocks:
            self._blocks.labels(state).set(count)
        return generate_latest(self._registry)
