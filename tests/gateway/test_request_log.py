"""One log line and one id for each request."""

import re

from structlog.testing import capture_logs

from tests.gateway.fakes import cluster_status
from tests.gateway.http.serving import STREAMED_PROMPT, in_event_loop, post, post_headers, serve, until
from tests.gateway.sdk_server.ports import generate, running_port
from tests.servers import until as wait_until
from tokenbus_common.settings import GatewaySettings


def fields(lines, *names):
    return [tuple(line.get(name) for name in names) for line in lines]


@in_event_loop
async def test_each_http_request_has_one_line_with_the_id_of_its_response():
    async with serve(settings=GatewaySettings(api_key=("secret-key",))) as frontend:
        http = frontend.http
        body = {"prompt": "secret prompt", "n": 3}
        with capture_logs() as lines:
            responses = [await http.post("/v1/completions", json=body, headers={"X-Request-Id": "x" * 129})]
            http.headers["Authorization"] = "Bearer secret-key"
            for path in ("/", "/live", "/ready", "/health", "/status", "/metrics"):
                assert (await http.get(path)).is_success
            responses += [
                await http.post("/v1/completions", json=body, headers={"X-Request-Id": "mine"}),
                await http.post("/v1/completions", json={**body, "stream": True}, headers={"X-Request-Id": "a b"}),
                await http.post("/v1/completions", json={**body, "model": "secret-model"}),
                await http.get("/secret-path"),
            ]
    assert fields(lines, "route", "model", "tenant", "status", "outcome") == [
        ("/v1/completions", "", "", 401, "unauthorized"),
        ("/v1/completions", "fake", "api-key:1", 200, "finished"),
        ("/v1/completions", "fake", "api-key:1", 200, "finished"),
        ("/v1/completions", "", "api-key:1", 404, "unknown_model"),
        ("unknown", "", "api-key:1", 404, "invalid_request"),
    ]
    assert lines[1]["completion_tokens"] == responses[1].json()["usage"]["completion_tokens"] == 3
    ids = [line["x_request_id"] for line in lines]
    for header in ("x-request-id", "request-id"):
        assert [response.headers[header] for response in responses] == ids
    assert ids.pop(1) == "mine"
    assert all(re.fullmatch("[0-9a-f]{32}", made_id) for made_id in ids)
    assert "secret" not in str(lines)


@in_event_loop
async def test_a_recovery_and_a_cancel_are_traced_to_their_request():
    async with serve(finishes=False) as frontend:
        with capture_logs() as lines:
            client = await frontend.connect(post(STREAMED_PROMPT))
            request_id = (await client.response()).headers["x-request-id"]
            frontend.table.receive("", cluster_status(without=["detokenizer"]), 0)
            client.writer.transport.abort()
            await until(lambda: len(lines) == 2)
    assert fields(lines, "event", "x_request_id", "outcome") == [
        ("recovering", request_id, None),
        ("request", request_id, "cancelled"),
    ]


@in_event_loop
async def test_a_refusal_by_the_connection_has_one_line():
    async with serve(body_timeout=0.05) as frontend:
        for data in (b"no HTTP\r\n\r\n", post_headers(10)):
            with capture_logs() as lines:
                response = await (await frontend.connect(data)).response()
                await until(lambda: lines)
            assert fields(lines, "status", "x_request_id") == [(response.status, response.headers["x-request-id"])]


def test_each_sdk_request_has_one_line():
    with running_port() as port, capture_logs() as lines:
        port.dealer().exchange(generate(prompt="a"))
        wait_until(lambda: lines)
        port.dealer().exchange(generate(prompt="a", model="other"))
    assert fields(lines, "route", "model", "status", "completion_tokens") == [
        ("sdk", "fake", 200, 1),
        ("sdk", "", 404, 0),
    ]
