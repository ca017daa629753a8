"""`model` and `watermark` on their way from each frontend to the tokenizer."""

import asyncio

import httpx
import pytest

from tests.gateway.fakes import AnsweringTable, sdk_port
from tests.model_info import with_adapters
from tokenbus import AsyncClient, InvalidRequestError
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_gateway.http.app import create_app

CHAT = [{"role": "user", "content": "Hello"}]


def http_request(table, path, body=None):
    async def send():
        transport = httpx.ASGITransport(create_app(table))
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as http:
            return await http.request("POST" if body else "GET", path, json=body)

    return asyncio.run(send())


def models_and_watermarks(table):
    return [(inputs.model, inputs.sampling.watermark) for inputs in table.tokenizer_inputs]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": CHAT}),
        ("/v1/responses", {"input": "a"}),
    ],
)
def test_the_openai_routes_pick_an_adapter_by_model(path, body):
    table = AnsweringTable()
    assert http_request(table, path, {**body, "model": "second", "watermark": True}).json()["model"] == "second"
    assert http_request(table, path, {**body, "model": "tgi"}).json()["model"] == "fake"
    refusal = http_request(table, path, {**body, "model": "third"})
    assert refusal.status_code == 404
    assert refusal.json()["error"]["code"] == "unknown_model"
    assert models_and_watermarks(table) == [("second", True), (None, False)]


def test_the_tgi_route_picks_an_adapter_by_adapter_id():
    table = AnsweringTable()
    for adapter_id, status in (("first", 200), ("third", 404)):
        body = {"inputs": "a", "parameters": {"adapter_id": adapter_id, "watermark": True}}
        assert http_request(table, "/generate", body).status_code == status
    assert models_and_watermarks(table) == [("first", True)]


def test_adapters_are_listed_under_their_parent():
    models = http_request(AnsweringTable(), "/v1/models").json()["data"]
    parents = [(model["id"], model.get("parent")) for model in models]
    assert parents == [("fake", None), ("first", "fake"), ("second", "fake")]


def test_the_sdk_picks_an_adapter_and_holds_the_next_gateway_to_it():
    first_table = AnsweringTable(finishes=False)
    second_table = AnsweringTable()

    async def scenario():
        async with sdk_port(second_table) as second_address:
            async with sdk_port(first_table) as first_address:
                client = AsyncClient([first_address, second_address])
                with pytest.raises(InvalidRequestError, match="no model third"):
                    await client.generate("a", model="third")
                stream = client.stream("a", model="second", watermark=True, timeout=30)
                await anext(stream)
            await anext(stream)
            await client.close()

    asyncio.run(scenario())
    (first,) = first_table.tokenizer_inputs
    (second,) = second_table.tokenizer_inputs
    assert (first.model, first.sampling.watermark, first.adapter_digest) == ("second", True, None)
    assert (second.model, second.output, second.adapter_digest) == ("second", [7], "2")


@pytest.mark.parametrize("later_adapters", [{"second": "2", "first": "retrained"}, {"second": "2"}])
def test_only_the_streams_of_an_adapter_that_has_changed_end(later_adapters):
    table = AnsweringTable(finishes=False)
    table.wake = lambda: None
    for name in (None, "first", "second"):
        table.open(InferenceRequest(prompt="a", model=name), lambda event: None, 0)
    table.answer()
    table.reset(0)
    table.receive("", with_adapters(**later_adapters), 0)
    table.tick(0)
    assert [request.inputs.model for request in table.requests] == [None, "second"]


def test_draft_tokens_are_counted_after_their_attempt_has_ended():
    table = AnsweringTable()
    table.receive("", MetricEvent(attempt=1, event="drafted", num_draft_tokens=5, num_accepted_tokens=3), 0)
    metrics = http_request(table, "/metrics").text
    assert "tokenbus_draft_tokens_total 5.0\n" in metrics
    assert "tokenbus_accepted_draft_tokens_total 3.0\n" in metrics
    assert "tokenbus_recoveries_total 0.0\n" in metrics
    assert "operator" not in metrics
