"""A gateway's Prometheus metrics.

Counters and histograms cover this gateway's requests alone, so they add up over gateways.
"""

import collections

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tokenbus_common.protocol.control import SERVICES, ClusterStatus
from tokenbus_common.protocol.scheduling import MetricEvent

LATENCY_BUCKETS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]  # seconds


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        self.requests = self._counter("requests", "Requests that have ended or were refused.", "outcome")
        self.generation_tokens = self._counter("generation_tokens", "Tokens of replies.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts of finished requests.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Prompt tokens that came from the prefix cache.")
        self.recoveries = self._counter("recoveries", "Times that a request went on after a service was lost.")
        self.ignored_fields = self._counter("ignored_fields", "Names that X-Tokenbus-Ignored headers have listed.")
        self._preemptions = self._counter("preemptions", "Times that a request gave its KV blocks back.")
        self._draft_tokens = self._counter("draft_tokens", "Tokens that workers have drafted.")
        self._accepted_tokens = self._counter("accepted_draft_tokens", "Draft tokens that the model has accepted.")

        self.time_to_first_token = self._histogram(
            "time_to_first_token", "From a request's arrival to its first token."
        )
        self.inter_token_latency = self._histogram("inter_token_latency", "Between two tokens of a reply.")
        self._queue_time = self._histogram("queue_time", "From reaching the scheduler to starting on a worker.")

        self._open_requests = self._gauge("open_requests", "Requests that this gateway holds.")
        self._members = self._gauge("cluster_members", "Ready processes on the bus.", "role")
        self._sequences = self._gauge("cluster_sequences", "Sequences in the scheduler.", "state")
        self._kv_blocks = self._gauge("cluster_kv_blocks", "KV blocks of all workers.", "state")

    def record(self, event: MetricEvent) -> None:
        """Count something that the scheduler reports about a request."""
        match event.event:
            case "started":
                self._queue_time.observe(event.queue_seconds)
            case "drafted":
                self._draft_tokens.inc(event.num_draft_tokens)
                self._accepted_tokens.inc(event.num_accepted_tokens)
            case "preempted":
                self._preemptions.inc()
            case "recovered":
                self.recoveries.inc()

    def render(self, cluster: ClusterStatus, num_open_requests: int) -> bytes:
        """Return all metrics in Prometheus's text format."""
        self._open_requests.set(num_open_requests)
        num_members = collections.Counter(member.role for member in cluster.members)
        for role in SERVICES:
            self._members.labels(role).set(num_members[role])
        self._sequences.labels("running").set(cluster.running)
        self._sequences.labels("waiting").set(cluster.waiting)
        for state, num_blocks in cluster.blocks:
            self._kv_blocks.labels(state).set(num_blocks)
        return generate_latest(self._registry)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"tokenbus_{name}", description, labels, registry=self._registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"tokenbus_{name}_seconds", description, buckets=LATENCY_BUCKETS, registry=self._registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"tokenbus_{name}", description, labels, registry=self._registry)
