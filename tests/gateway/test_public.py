"""A server as an operator runs it for others: keys, TLS, origins, metrics and traces."""

import ssl
import threading
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.http.certificate import save_certificate
from tests.servers import Processes, free_ports, until
from tokenbus import AuthenticationError, Client

FIRST_KEY = {"Authorization": "Bearer first-key"}
SECOND_KEY = {"Authorization": "Bearer second-key"}
ALLOWED_ORIGIN = "https://app.example"


@dataclass(frozen=True)
class Collector:
    url: str
    spans: list  # each span that has arrived, with the attributes of its resource


def spans_with_resources(export):
    for batch in export.resource_spans:
        resource = {attribute.key: attribute.value.string_value for attribute in batch.resource.attributes}
        for scope in batch.scope_spans:
            for span in scope.spans:
                yield span, resource


@pytest.fixture(scope="module")
def collector():
    """An OTLP receiver."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                spans.extend(spans_with_resources(ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield Collector(f"http://127.0.0.1:{receiver.server_port}", spans)
        receiver.shutdown()


@pytest.fixture(scope="module")
def gateways(tiny_model, tmp_path_factory, collector):
    """A plain gateway and one with TLS, on one bus."""
    folder = tmp_path_factory.mktemp("public")
    certificate = save_certificate(folder)
    bus_flags = ["--bus", f"tcp://127.0.0.1:{free_ports(2)[0]}"]
    key_flags = ["--api-key", "first-key", "--api-key", "second-key"]
    trace_flags = ["--otlp-endpoint", collector.url, "--otlp-service-name", "ours"]
    secure_flags = ["--ssl-certfile", certificate, "--allowed-origin", ALLOWED_ORIGIN]
    key_variables = {"TOKENBUS_API_KEY": "first-key second-key"}
    with Processes(folder) as processes:
        plain = processes.gateway("serve", tiny_model, "--device", "cpu", *bus_flags, *key_flags, *trace_flags)
        secure = processes.gateway("gateway", *bus_flags, *secure_flags, env=key_variables)
        ssl_context = ssl.create_default_context(cafile=certificate)
        secure.http = httpx.Client(base_url=secure.url.replace("http", "https"), verify=ssl_context, trust_env=False)
        yield plain.ready(), secure.ready()


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer first-keys"}], ids=["no key", "wrong key"])
def test_every_route_but_the_probes_and_the_page_needs_a_key(gateways, headers):
    plain, _ = gateways
    methods_by_path = plain.http.get("/openapi.json", headers=FIRST_KEY).json()["paths"]
    methods_by_path["/openapi.json"] = ["get"]
    public_routes = []
    for path, methods in methods_by_path.items():
        for method in methods:
            if plain.http.request(method, path, headers=headers).status_code != 401:
                public_routes.append(f"{method} {path}")
    assert public_routes == ["get /live", "get /ready", "get /health"]
    for path in ("/", "/page/page.js", "/page/page.css"):
        assert plain.http.get(path, headers=headers).status_code == 200
    assert "first-key" not in plain.process.output()
    assert "second-key" not in plain.process.output()


def test_a_key_has_its_own_prefix_cache_across_frontends_and_gateways(gateways):
    plain, secure = gateways
    prompt = [5] * 40
    with Client(plain.sdk) as client, pytest.raises(AuthenticationError):
        client.generate("a")
    with Client(plain.sdk, api_key="first-key") as client:
        client.generate(prompt)

    def num_cached_tokens(headers):
        usage = secure.http.post("/v1/completions", json={"prompt": prompt}, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert num_cached_tokens(SECOND_KEY) == 0
    assert num_cached_tokens(FIRST_KEY) == 32


def test_only_an_allowed_origin_passes_the_cors_preflight(gateways):
    def is_allowed(gateway, origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return "access-control-allow-origin" in gateway.http.options("/v1/completions", headers=headers).headers

    plain, secure = gateways
    assert is_allowed(secure, ALLOWED_ORIGIN)
    assert not is_allowed(secure, "https://other.example")
    assert not is_allowed(plain, ALLOWED_ORIGIN)


def metric_totals(gateways):
    """The value of each metric, summed over its labels and over the gateways."""
    totals = Counter()
    for gateway in gateways:
        for family in text_string_to_metric_families(gateway.http.get("/metrics", headers=FIRST_KEY).text):
            for sample in family.samples:
                totals[sample.name] += sample.value
    return totals


def test_metrics_add_up_over_gateways(gateways):
    before = metric_totals(gateways)
    body = {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True}
    for gateway in gateways:
        gateway.http.post("/v1/completions", json=body, headers=FIRST_KEY)
    increase = metric_totals(gateways) - before
    assert increase["tokenbus_generation_tokens_total"] == 10
    assert increase["tokenbus_prompt_tokens_total"] == 6
    assert increase["tokenbus_requests_total"] == 2
    assert increase["tokenbus_time_to_first_token_seconds_count"] == 2
    assert increase["tokenbus_inter_token_latency_seconds_count"] == 8
    assert increase["tokenbus_queue_time_seconds_count"] == 2
    plain, _ = gateways
    assert 'tokenbus_cluster_members{role="gateway"} 2.0' in plain.http.get("/metrics", headers=FIRST_KEY).text


def test_the_callers_trace_continues_through_the_services(gateways, collector):
    plain, _ = gateways
    trace_id = "ab" * 16
    parent_span_id = "cd" * 8
    headers = {**FIRST_KEY, "traceparent": f"00-{trace_id}-{parent_span_id}-01"}
    plain.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)

    def spans_by_role_and_name():
        spans = {}
        for span, resource in collector.spans:
            if span.trace_id.hex() == trace_id:
                spans[resource["tokenbus.role"], span.name] = span
        return spans

    until(lambda: len(spans_by_role_and_name()) == 5)
    spans = spans_by_role_and_name()
    root = spans.pop(("gateway", "generate"))
    assert root.parent_span_id.hex() == parent_span_id
    assert {role for role, _ in spans} == {"tokenizer", "scheduler", "detokenizer"}
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    assert {resource["service.name"] for _, resource in collector.spans} == {"ours"}
