"""Fields that are ignored or refused, and what the client, the log and the metrics learn of them."""

import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from tests.gateway.http.serving import in_event_loop, serve
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http import route

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "a"}]
MARKED = [{"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {}}], "trace": 1}]
GRAMMAR_TOOL = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
WITH_IGNORED_FIELDS = [
    (CHAT, {"messages": MARKED, "modalities": ["text"]}, {"cache_control", "trace", "modalities"}),
    (CHAT, {"messages": ASK, "stream": True, "stream_options": {"pace": 1}}, {"pace"}),
    ("/v1/completions", {"prompt": "a", "suffix": "", "typical_p": 1.0, "absent": None}, {"suffix", "typical_p"}),
    ("/v1/responses", {"input": "a", "text": {"verbosity": "low"}}, {"verbosity"}),
    ("/v1/responses", {"input": "a", "tools": [{"type": "web_search", "filters": {}}]}, {"web_search"}),
    ("/v1/responses", {"input": [{"type": "web_search_call", "id": "1"}, *ASK]}, {"web_search_call"}),
    ("/v1/responses", {"input": "a", "tools": [GRAMMAR_TOOL]}, {"format"}),
    ("/v1/responses", {"input": "a", "truncation": "auto"}, {"truncation"}),
    ("/v1/responses", {"input": "a", "include": ["file_search_call.results"]}, {"file_search_call.results"}),
    ("/generate", {"inputs": "a", "parameters": {"use_cache": True}}, {"use_cache"}),
    ("/tokenize", {"messages": MARKED}, {"cache_control", "trace"}),
]


async def metric(frontend, name):
    lines = (await frontend.http.get("/metrics")).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"tokenbus_{name} "))


@pytest.mark.parametrize(("path", "body", "names"), WITH_IGNORED_FIELDS)
@in_event_loop
async def test_ignored_fields_are_named_counted_and_logged_once(path, body, names):
    async with serve() as frontend:
        with capture_logs() as logs:
            for _ in range(2):
                response = await frontend.http.post(path, json=body)
                assert response.status_code == 200
                assert set(response.headers["x-tokenbus-ignored"].split(", ")) == names
        assert sorted(entry["field"] for entry in logs if "field" in entry) == sorted(names)
        assert await metric(frontend, "ignored_fields_total") == 2 * len(names)


@pytest.mark.parametrize(("path", "body", "names"), WITH_IGNORED_FIELDS)
@in_event_loop
async def test_strict_fields_refuses_them(path, body, names):
    async with serve(settings=GatewaySettings(strict_fields=True)) as frontend:
        response = await frontend.http.post(path, json=body)
        assert response.status_code in (400, 422)
        assert any(name in response.text for name in names)


@pytest.mark.parametrize(("strict", "header"), [(False, "user"), (True, None)])
@in_event_loop
async def test_a_hint_of_openais_passes_even_strict_fields(strict, header):
    async with serve(settings=GatewaySettings(strict_fields=strict)) as frontend:
        response = await frontend.http.post(CHAT, json={"messages": ASK, "user": "u"})
        assert response.status_code == 200
        assert response.headers.get("x-tokenbus-ignored") == header


@in_event_loop
async def test_validation_outside_a_route_stays_strict():
    body = {"messages": MARKED, "stream": True}
    async with serve(finishes=False) as frontend, frontend.http.stream("POST", CHAT, json=body):
        with pytest.raises(ValidationError, match="hint"):
            InferenceRequest.model_validate({"prompt": "a", "hint": 1})


@in_event_loop
async def test_any_name_is_safe_in_the_header():
    body = b'{"prompt": "a", "x\\r\\nSet-Cookie: 1": 1, "a, \\u00e9": 1, "\\ud800": 1, "": 1}'
    async with serve() as frontend:
        response = await frontend.http.post(
            "/v1/completions", content=body, headers={"content-type": "application/json"}
        )
        assert response.headers["x-tokenbus-ignored"] == 'x%0D%0ASet-Cookie%3A%201, a%2C%20%C3%A9, %3F, ""'


@in_event_loop
async def test_the_header_and_the_log_are_bounded(monkeypatch):
    monkeypatch.setattr(route, "MAX_LOGGED_NAMES", 5)
    fields = {f"{number}{'é' * 1000}": 1 for number in range(100)}
    async with serve() as frontend:
        with capture_logs() as logs:
            response = await frontend.http.post("/v1/completions", json={"prompt": "a", **fields})
        assert [len(name) for name in response.headers["x-tokenbus-ignored"].split(", ")] == [64] * 32
        assert sum("field" in entry for entry in logs) == 5


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": "a", "use_beam_search": True}, "use_beam_search"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, "model"),
        ("/v1/completions", {"prompt": "a", "priority": 1}, "priority"),
        ("/v1/completions", {}, "prompt"),
        (CHAT, {"messages": ASK, "modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"messages": ASK, "typical_p": 0.5}, "typical_p"),
        (CHAT, {"messages": [5]}, "messages.0"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {}}]}, "messages.0.function_call"),
        (CHAT, {"messages": ASK, "tool_choice": {"type": "function"}}, "tool_choice.function"),
        (CHAT, {"messages": ASK, "reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        (CHAT, {"messages": ASK, "guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        (CHAT, {"messages": ASK, "guided_json": "{"}, "guided_json"),
        ("/tokenize", {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "1"}]}, "input.0"),
        ("/v1/responses", {"input": "a", "tools": [{"name": "f"}]}, "tools.0"),
        ("/v1/responses", {"input": "a", "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("/v1/responses", {"input": "a", "top_p": 2}, "top_p"),
        ("/v1/responses", {"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input.0.call_id"),
    ],
)
@in_event_loop
async def test_a_refusal_names_its_param_and_is_counted_and_logged(path, body, param):
    async with serve() as frontend:
        with capture_logs() as logs:
            response = await frontend.http.post(path, json=body)
        error = response.json()["error"]
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert "ChatMessage" not in error["message"]
        assert response.headers["x-should-retry"] == "false"
        assert [(entry["event"], entry["param"]) for entry in logs] == [("request", param)]
        assert await metric(frontend, f'requests_total{{outcome="{error["code"]}"}}') == 1


@in_event_loop
async def test_an_overflow_has_openais_code():
    async with serve() as frontend:
        prompt = [1] * (frontend.table.upstream.model.max_total_tokens + 1)
        response = await frontend.http.post("/v1/completions", json={"prompt": prompt})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@in_event_loop
async def test_an_overloaded_server_asks_for_a_retry():
    async with serve(finishes=False, settings=GatewaySettings(max_concurrent_requests=1)) as frontend:
        async with frontend.http.stream("POST", CHAT, json={"messages": ASK, "stream": True}):
            response = await frontend.http.post(CHAT, json={"messages": ASK})
        assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
        assert "x-should-retry" not in response.headers
