"""The series of models and tenants, as Prometheus's own parser reads them."""

import hashlib
import random

import pytest
from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.fakes import cluster_status
from tests.model_info import WELCOME
from tokenbus_common.errors import RequestError
from tokenbus_common.plan import GatewayPlan, ModelPlan
from tokenbus_common.protocol.output import Output, OutputEnd
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted
from tokenbus_common.settings import BusSettings, GatewaySettings, TenantSettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.request import Caller
from tokenbus_gateway.series import LATENCY_BUCKETS
from tokenbus_gateway.status import render_metrics

ODD_NAME = 'a "b" \\ c'


def plan_of(models=("chat", ODD_NAME), tenants=("search", "mail"), **fields):
    return GatewayPlan(
        models=[ModelPlan(name=name, buses=[BusSettings(bus=f"ipc:///{len(name)}")]) for name in models],
        tenants={name: TenantSettings(keys=(f"key-of-{name}",)) for name in tenants},
        **fields,
    )


def table_of(plan):
    """Only the first model serves."""
    table = RequestTable(plan, random.Random(0), 0)
    table.catalog.upstreams[0].receive("", WELCOME, 0)
    table.catalog.upstreams[0].receive("", cluster_status(), 0)
    return table


def start(table, key, model="chat"):
    caller = Caller(table.admission.tenant(key))
    request = table.open(InferenceRequest(prompt="a", model=model), lambda _: None, 0, caller)
    table.tick(0)
    if request.route:
        request.upstream.receive("", Accepted(attempt=request.route.attempt, num_prompt_tokens=20), 0)
    return request


def send_token(request, now, is_last=False):
    attempt = request.route.attempt
    ends = {attempt: OutputEnd(finish_reason="stop", num_cached_tokens=16)} if is_last else {}
    request.upstream.receive("", Output(attempts=[attempt], token_ids=[7], texts=["x"], ends=ends), now)


def samples(table, name, **labels):
    families = text_string_to_metric_families(render_metrics(table).decode())
    named = [sample for family in families for sample in family.samples if sample.name == f"tokenbus_{name}"]
    return [sample for sample in named if labels.items() <= sample.labels.items()]


def values(table, name, **labels):
    return [sample.value for sample in samples(table, name, **labels)]


def test_a_tenant_is_counted_apart_and_a_cancelled_prompt_counts():
    table = table_of(plan_of())
    send_token(start(table, "key-of-search"), 1, is_last=True)
    table.cancel(start(table, "key-of-search"))
    send_token(start(table, "key-of-mail"), 3)

    search = {"model": "chat", "tenant": "search"}
    outcomes = {sample.labels["outcome"]: sample.value for sample in samples(table, "tenant_requests_total", **search)}
    assert outcomes == {"finished": 1, "cancelled": 1}
    assert values(table, "tenant_prompt_tokens_total", **search) == [40]
    assert values(table, "tenant_cached_prompt_tokens_total", **search) == [16]
    assert values(table, "tenant_generation_tokens_total") == [1, 1]
    assert values(table, "tenant_open_requests") == [0, 1]
    assert values(table, "tenant_time_to_first_token_seconds_sum") == [1, 3]
    assert values(table, "prompt_tokens_total") == [20]


def test_the_histograms_are_those_of_the_client_library():
    table = table_of(plan_of())
    request = start(table, "key-of-mail")
    expected = Histogram("gaps", "", buckets=LATENCY_BUCKETS, registry=CollectorRegistry())
    now = 0
    send_token(request, now)
    for gap in (0.5, 0, 1, 2**-10, 0.25, 512):
        now += gap
        send_token(request, now)
        expected.observe(gap)
    for suffix in ("_bucket", "_count", "_sum"):
        wanted = [(each.labels, each.value) for each in expected.collect()[0].samples if each.name.endswith(suffix)]
        name = f"inter_token_latency_seconds{suffix}"
        assert [(each.labels, each.value) for each in samples(table, name)] == wanted
        assert values(table, f"model_{name}", model="chat") == [value for _, value in wanted]


def test_requests_that_the_gateway_holds_count_as_waiting():
    table = table_of(plan_of(problems=["line 3"]))
    start(table, "key-of-mail", ODD_NAME)
    assert values(table, "model_sequences", model=ODD_NAME, state="waiting") == [1]
    assert values(table, "model_serving") == [1, 0]
    assert values(table, "model_members", role="worker") == [1, 0]
    assert values(table, "config_problems") == [1]


def test_the_series_of_a_removed_model_or_tenant_end_though_its_requests_are_open():
    table = table_of(plan_of())
    request = start(table, "key-of-mail")
    start(table, "key-of-search", ODD_NAME)
    table.apply(plan_of(models=["chat"], tenants=["search"]), 0)
    table.tick(0)
    send_token(request, 1, is_last=True)
    assert samples(table, "tenant_requests_total") == []
    assert [sample.labels for sample in samples(table, "model_serving")] == [{"model": "chat"}]
    assert sum(values(table, "requests_total")) == 2


def test_no_label_comes_from_a_key_or_a_request():
    table = table_of(plan_of(settings=GatewaySettings(api_key=("first", "second"))))
    with pytest.raises(RequestError):
        start(table, "second", "made-up")
    (sample,) = samples(table, "tenant_requests_total")
    assert sample.labels == {"model": "", "tenant": "api-key:2", "outcome": "unknown_model"}
    assert hashlib.sha256(b"second").hexdigest()[:8].encode() not in render_metrics(table)
