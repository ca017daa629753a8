"""A gateway's Prometheus metrics: the totals, and the series of each model and tenant.

Counters and histograms cover this gateway's requests alone, so they add up over gateways.
"""

import collections
import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from tokenbus_common.protocol.control import SERVICES, ClusterStatus
from tokenbus_gateway.catalog import ServedModel
from tokenbus_gateway.series import LATENCIES, Histogram, Latency, Sample, TenantSeries, format_family, format_label

# The name, the kind, the field of TenantSeries and the description.
TENANT_NUMBERS = [
    ("prompt_tokens_total", "counter", "num_prompt_tokens", "Tokens of the prompts that a scheduler has accepted."),
    ("cached_prompt_tokens_total", "counter", "num_cached_tokens", "Prompt tokens that came from the prefix cache."),
    ("generation_tokens_total", "counter", "num_generated_tokens", "Tokens of replies."),
    ("open_requests", "gauge", "num_open_requests", "Requests that this gateway holds."),
]


@dataclass(frozen=True)
class GaugeValues:
    """The state of the server at the time of a scrape."""

    total: ClusterStatus
    by_model: dict[ServedModel, ClusterStatus]  # `waiting` includes the requests that this gateway holds back
    num_open_requests: int
    num_problems: int


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._start_time = time.time()

        self.requests = self._counter("requests", "Requests that have ended or were refused.", "outcome")
        self.generation_tokens = self._counter("generation_tokens", "Tokens of replies.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts of finished requests.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Prompt tokens that came from the prefix cache.")
        self.recoveries = self._counter("recoveries", "Times that a request went on after a service was lost.")
        self.ignored_fields = self._counter("ignored_fields", "Names that X-Tokenbus-Ignored headers have listed.")
        self.preemptions = self._counter("preemptions", "Times that a request gave its KV blocks back.")
        self.recomputed_tokens = self._counter("recomputed_tokens", "Tokens that a request computed a second time.")
        self.fetched_blocks = self._counter("kv_fetched_blocks", "KV blocks that came from another worker group.")
        self.disk_blocks = self._counter("kv_disk_blocks", "KV blocks that came from a group's own disk cache.")
        self.missed_blocks = self._counter("kv_missed_blocks", "KV blocks that were asked for and did not come.")
        self.draft_tokens = self._counter("draft_tokens", "Tokens that workers have drafted.")
        self.accepted_tokens = self._counter("accepted_draft_tokens", "Draft tokens that the model has accepted.")

        self._open_requests = self._gauge("open_requests", "Requests that this gateway holds.")
        self._members = self._gauge("cluster_members", "Ready processes on the bus.", "role")
        self._sequences = self._gauge("cluster_sequences", "Sequences in the scheduler.", "state")
        self._kv_blocks = self._gauge("cluster_kv_blocks", "KV blocks of all workers.", "state")
        self._problems = self._gauge("config_problems", "Reasons why the config file, or a part, is not in force.")

        self._total_histograms = _new_histograms()
        self._model_histograms: dict[ServedModel, dict[str, Histogram]] = {}
        self._tenant_labels: dict[str, str] = {}  # by the tenant's name
        self._tenant_series: dict[tuple[ServedModel | None, str], TenantSeries] = {}  # by the model and that name

    def configure(self, models: list[ServedModel], tenant_labels: dict[str, str]) -> None:
        """Only these models and tenants have series from now on."""
        self._model_histograms = {model: self._model_histograms.get(model) or _new_histograms() for model in models}
        self._tenant_series = {
            (model, tenant): series
            for (model, tenant), series in self._tenant_series.items()
            if (model is None or model in self._model_histograms)
            and tenant_labels.get(tenant) == self._tenant_labels[tenant]
        }
        self._tenant_labels = tenant_labels

    def tenant_label(self, tenant: str) -> str:
        return self._tenant_labels.get(tenant, "")

    def series(self, model: ServedModel | None, tenant: str) -> TenantSeries:
        """`model` is None for a request that was refused before its model was known."""
        if tenant not in self._tenant_labels:  # The tenant was removed while the request's body came in.
            tenant = ""
        if (model, tenant) not in self._tenant_series:
            shared = [self._total_histograms, self._model_histograms[model]] if model else []
            latencies = [Latency([histograms[name] for histograms in shared]) for name in LATENCIES]
            first_token, inter_token, queue_time = latencies
            self._tenant_series[model, tenant] = TenantSeries(first_token, inter_token, queue_time)
        return self._tenant_series[model, tenant]

    def render(self, values: GaugeValues, only_tenant: str | None = None) -> bytes:
        """Return the metrics in Prometheus's text format. `only_tenant` leaves out the other tenants' series."""
        self._open_requests.set(values.num_open_requests)
        self._problems.set(values.num_problems)
        for role, num_members in _count_members(values.total).items():
            self._members.labels(role).set(num_members)
        for state, num_sequences in _count_sequences(values.total).items():
            self._sequences.labels(state).set(num_sequences)
        for state, num_blocks in values.total.blocks:
            self._kv_blocks.labels(state).set(num_blocks)
        # A lone gateway's model has no name, and so no series, until a scheduler has described it.
        model_labels = {model: format_label("model", model.name) for model in values.by_model if model.name}
        families = [
            *self._histogram_families(model_labels),
            *_model_gauge_families(model_labels, values.by_model),
            *self._tenant_families(model_labels, only_tenant),
        ]
        return generate_latest(self._registry) + "".join(families).encode(errors="replace")

    def _histogram_families(self, model_labels: dict[ServedModel, str]) -> Iterator[str]:
        for name, description in LATENCIES.items():
            yield format_family(f"{name}_seconds", "histogram", description, self._total_histograms[name].samples(""))
            yield format_family(f"{name}_seconds_created", "gauge", description, [("", "", self._start_time)])
            samples: list[Sample] = []
            for model, labels in model_labels.items():
                samples += self._model_histograms[model][name].samples(labels)
            yield format_family(f"model_{name}_seconds", "histogram", description, samples)

    def _tenant_families(self, model_labels: dict[ServedModel, str], only_tenant: str | None) -> Iterator[str]:
        outcomes: list[Sample] = []
        served: dict[str, TenantSeries] = {}  # by the text of the labels
        for (model, tenant), series in self._tenant_series.items():
            model_label = model_labels.get(model) if model else 'model=""'
            if model_label is None or only_tenant not in (None, tenant):
                continue
            labels = f"{model_label},{format_label('tenant', self._tenant_labels[tenant])}"
            outcomes += [("", f'{labels},outcome="{outcome}"', count) for outcome, count in series.outcomes.items()]
            if model:
                served[labels] = series
        yield format_family("tenant_requests_total", "counter", "Requests that have ended or were refused.", outcomes)
        for name, kind, field, description in TENANT_NUMBERS:
            numbers = (("", labels, getattr(series, field)) for labels, series in served.items())
            yield format_family(f"tenant_{name}", kind, description, numbers)
        for name, description in LATENCIES.items():
            samples: list[Sample] = []
            for labels, series in served.items():
                samples += getattr(series, name).samples(labels)
            yield format_family(f"tenant_{name}_seconds", "summary", description, samples)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"tokenbus_{name}", description, labels, registry=self._registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"tokenbus_{name}", description, labels, registry=self._registry)


def _new_histograms() -> dict[str, Histogram]:
    return {name: Histogram() for name in LATENCIES}


def _count_members(cluster: ClusterStatus) -> dict[str, int]:
    num_members = collections.Counter(member.role for member in cluster.members)
    return {role: num_members[role] for role in SERVICES}


def _count_sequences(cluster: ClusterStatus) -> dict[str, int]:
    return {"running": cluster.running, "waiting": cluster.waiting}


def _model_gauge_families(
    model_labels: dict[ServedModel, str], clusters: dict[ServedModel, ClusterStatus]
) -> Iterator[str]:
    serving: list[Sample] = []
    members: list[Sample] = []
    sequences: list[Sample] = []
    blocks: list[Sample] = []
    for model, labels in model_labels.items():
        cluster = clusters[model]
        serving.append(("", labels, model.upstream.is_serving))
        members += [("", f'{labels},role="{role}"', count) for role, count in _count_members(cluster).items()]
        sequences += [("", f'{labels},state="{state}"', count) for state, count in _count_sequences(cluster).items()]
        blocks += [("", f'{labels},state="{state}"', count) for state, count in cluster.blocks]
    yield format_family("model_serving", "gauge", "1 if a request would be served at once.", serving)
    yield format_family("model_members", "gauge", "Ready processes on the model's buses.", members)
    yield format_family("model_sequences", "gauge", "Sequences in the scheduler, or held in this gateway.", sequences)
    yield format_family("model_kv_blocks", "gauge", "KV blocks of the model's workers.", blocks)
