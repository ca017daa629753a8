"""What an operator sees of a server with two models: the metrics port, traces, and the commands."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.servers import Processes, free_ports, until
from tokenbus_cli.main import app
from tokenbus_common.errors import FatalError

pytestmark = pytest.mark.slow

ONE_SPAN = """
import json, sys
from tokenbus_common.settings import SharedSettings
from tokenbus_common.tracing import Span, configure_tracing, flush_traces
configure_tracing("gateway", SharedSettings(**json.loads(sys.argv[1])))
Span("generate", None).end()
flush_traces()
"""


def as_dict(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@pytest.fixture
def collector():
    """Its `spans` have the attributes of each span and of its resource, and the path and a header of the export."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for batch in export.resource_spans:
                shared = {**as_dict(batch.resource.attributes), "path": self.path, "token": self.headers["token"]}
                spans = [span for scope in batch.scope_spans for span in scope.spans]
                server.spans += [{**shared, **as_dict(span.attributes)} for span in spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("variables", "flags", "expected", "warning"),
    [
        ({}, "{}", {"path": "/v1/traces", "service.name": "tokenbus"}, ""),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "URL/own"}, "{}", {"path": "/own"}, ""),
        (
            {"SERVICE_NAME": "theirs"},
            '{"otlp_endpoint": "URL/flag", "otlp_service_name": "ours"}',
            {"path": "/flag/v1/traces", "service.name": "ours"},
            "",
        ),
        ({"EXPORTER_OTLP_PROTOCOL": "grpc"}, "{}", {}, "PROTOCOL is not served"),
        ({"EXPORTER_OTLP_TIMEOUT": "soon"}, "{}", {}, "no number of milliseconds"),
        ({"TRACES_SAMPLER": "always_off"}, "{}", None, ""),
        ({"TRACES_EXPORTER": "none"}, "{}", None, ""),
        ({"SDK_DISABLED": "true"}, "{}", None, ""),
    ],
)
def test_tracing_obeys_the_standard_variables(collector, variables, flags, expected, warning):
    variables = {"EXPORTER_OTLP_ENDPOINT": "URL", **variables}
    env = {f"OTEL_{name}": value.replace("URL", collector.url) for name, value in variables.items()}
    command = [sys.executable, "-c", ONE_SPAN, flags.replace("URL", collector.url)]
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True, timeout=60).stdout
    assert warning in output if warning else not output
    if expected is None:
        assert collector.spans == []
    else:
        (span,) = collector.spans
        assert expected.items() <= span.items()


def test_an_operator_sees_and_reaches_each_model(tiny_model, tmp_path, collector, capsys, monkeypatch):
    names = [f"{tmp_path.parent.name}-{letter}" for letter in "ab"]  # No other server on this host has these.
    config = tmp_path / "fleet.toml"
    models = "".join(f'[models.{name}]\nmodel = "{tiny_model}"\nkv-cache-tokens = 512\n' for name in names)
    config.write_text(f'{models}[tenants.search]\nkeys = ["key"]\n')
    (port,) = free_ports(1)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "token=abc",
        "OTEL_SERVICE_NAME": "theirs",
        "OTEL_RESOURCE_ATTRIBUTES": "team=search",
    }
    with Processes(tmp_path) as processes, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as probe:
        server = processes.gateway("serve", "--config", config, "--device", "cpu", "--metrics-port", port, env=env)
        server.ready().http.headers["Authorization"] = "Bearer key"
        until(lambda: all(probe.get("/health", params={"model": name}).is_success for name in names))
        response = server.post([5] * 40, model=names[1], max_tokens=3, ignore_eos=True)
        assert probe.get("/ready").is_success
        assert probe.post("/v1/completions", json={"prompt": "a"}).status_code == 404
        assert f'generation_tokens_total{{model="{names[1]}",tenant="search"}} 3.0' in probe.get("/metrics").text

        until(lambda: len(collector.spans) == 5)
        (span,) = [span for span in collector.spans if span["tokenbus.role"] == "gateway"]
        expected = {
            "token": "abc",
            "service.name": "theirs",
            "team": "search",
            "tokenbus.x_request_id": response.headers["x-request-id"],
            "gen_ai.operation.name": "text_completion",
            "gen_ai.request.model": names[1],
            "gen_ai.request.max_tokens": 3,
            "gen_ai.usage.input_tokens": 40,
            "gen_ai.usage.output_tokens": 3,
        }
        assert expected.items() <= span.items()

        app(["status", "--url", server.url, "--api-key", "key"])
        shown = capsys.readouterr().out
        assert all(f"{name}: serving" in shown for name in names)
        assert all(str(member["pid"]) in shown for member in server.status()["members"])

        monkeypatch.setenv("TOKENBUS_MODEL", names[0])
        with pytest.raises(FatalError, match="choose with --model"):
            app(["reset-cache"])
        for name, num_blocks in zip(names, (0, 2), strict=True):
            app(["reset-cache", "--model", name])
            assert f"forgotten {num_blocks} blocks" in capsys.readouterr().out
