"""A server as an operator runs it for others: keys, TLS, origins, metrics and traces."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import Processes, free_ports, until
from tokenbus import AuthenticationError, Client

FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in ("first-key", "second-key"))


@pytest.fixture(scope="module")
def collector():
    """An OTLP receiver: the role and the span of everything that it gets."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for batch in export.resource_spans if self.path == "/v1/traces" else ():
                resource = {each.key: each.value.string_value for each in batch.resource.attributes}
                spans.extend((resource, span) for scope in batch.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}", spans
        receiver.shutdown()


@pytest.fixture(scope="module")
def gateways(tiny_model, tmp_path_factory, collector):
    """Two on one bus, the second with TLS."""
    folder, bus = tmp_path_factory.mktemp("public"), ["--bus", f"tcp://127.0.0.1:{free_ports(2)[0]}"]
    pem = folder / "both.pem"
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*certify.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    flags = f"--api-key first-key --api-key second-key --otlp-endpoint {collector[0]} --otlp-service-name ours"
    with Processes(folder) as started:
        plain = started.gateway("serve", tiny_model, "--device", "cpu", *bus, *flags.split())
        keys = {"TOKENBUS_API_KEY": "first-key second-key"}
        secure = started.gateway(
            "gateway", *bus, "--ssl-certfile", pem, "--allowed-origin", "https://app.example", env=keys
        )
        trust = ssl.create_default_context(cafile=pem)
        secure.http = httpx.Client(base_url=secure.url.replace("http", "https"), verify=trust, trust_env=False)
        yield plain.ready(), secure.ready()


def test_every_route_but_health_and_the_page_wants_a_key(gateways):
    http = gateways[0].http
    routes = {**http.get("/openapi.json", headers=FIRST).json()["paths"], "/openapi.json": ["get"]}
    for headers in ({}, {"Authorization": "Bearer first-keys"}):
        statuses = {
            (method, path): http.request(method, path, headers=headers).status_code
            for path in routes
            for method in routes[path]
        }
        assert [route for route, status in statuses.items() if status != 401] == [("get", "/health")]
    assert [http.get(path).status_code for path in ("/", "/page/page.js", "/page/page.css")] == [200] * 3
    assert "-key" not in gateways[0].process.output().replace("--api-key", "")


def test_a_key_has_one_cache_on_every_face_and_gateway_and_shares_it_with_no_other(gateways):
    with Client(gateways[0].sdk) as client, pytest.raises(AuthenticationError):
        client.generate("a")
    with Client(gateways[0].sdk, api_key="first-key") as client:
        client.generate([5] * 40)
    replies = [
        gateways[1].http.post("/v1/completions", json={"prompt": [5] * 40}, headers=key) for key in (SECOND, FIRST)
    ]
    assert [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32]


def test_only_a_named_origin_is_let_in(gateways):
    def allowed(gateway, origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return "access-control-allow-origin" in gateway.http.options("/v1/completions", headers=headers).headers

    assert [allowed(each, "https://app.example") for each in gateways] == [False, True]
    assert not allowed(gateways[1], "https://other.example")


def test_metrics_add_up_over_gateways(gateways):
    def totals():
        pages = [text_string_to_metric_families(each.http.get("/metrics", headers=FIRST).text) for each in gateways]
        samples = [sample for page in pages for family in page for sample in family.samples]
        names = ["generation_tokens_total", "prompt_tokens_total", "requests_total"]
        names += [f"{name}_seconds_count" for name in ("time_to_first_token", "inter_token_latency", "queue_time")]
        return [sum(sample.value for sample in samples if sample.name == f"tokenbus_{name}") for name in names]

    before = totals()
    for gateway in gateways:
        gateway.http.post(
            "/v1/completions", json={"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True}, headers=FIRST
        )
    assert [after - earlier for after, earlier in zip(totals(), before, strict=True)] == [10, 6, 2, 2, 8, 2]
    assert 'tokenbus_cluster_members{role="gateway"} 2.0' in gateways[0].http.get("/metrics", headers=FIRST).text


def test_one_trace_continues_the_callers_through_the_services(gateways, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = {**FIRST, "traceparent": f"00-{trace}-{parent}-01"}
    gateways[0].http.post(
        "/v1/completions", content=json.dumps({"prompt": "a"}), headers={**headers, "content-type": "application/json"}
    )

    def ours():
        return {
            (resource["tokenbus.role"], span.name): span
            for resource, span in collector[1]
            if span.trace_id.hex() == trace
        }

    until(lambda: len(ours()) == 5)
    spans = ours()
    root = spans.pop(("gateway", "generate"))
    assert {role for role, _ in spans} == {"tokenizer", "scheduler", "detokenizer"}
    assert (root.parent_span_id.hex(), {span.parent_span_id for span in spans.values()}) == (parent, {root.span_id})
    assert {resource["service.name"] for resource, _ in collector[1]} == {"ours"}
