"""`model` and `watermark` on their way from each face to the tokenizer, which the test stands in for."""

import asyncio
import random
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.cards import with_adapters
from tests.servers import free_ports
from tokenbus import AsyncClient, InvalidRequestError
from tokenbus_common.protocol.control import ClusterStatus, MemberInfo
from tokenbus_common.protocol.output import Output, OutputEnd, OutputExtras, PositionLogprobs
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted, Encode, MetricEvent
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import NEEDED, RequestTable
from tokenbus_gateway.http.app import create_app
from tokenbus_gateway.sdk_server import SdkServer

CHAT = [{"role": "user", "content": "Hello"}]
SCORED = OutputExtras(logprobs=[PositionLogprobs(token_ids=[7], token_bytes=[b"x"], is_special=[False], logprobs=[-1])])


class Bus(RequestTable):
    """Answers each request with one token."""

    def __init__(self, ends=True):
        super().__init__(GatewaySettings(), random.Random(0), 0)
        self.asks, self.ends = [], ends
        self.receive("", with_adapters(first="1", second="2"), 0)
        self.receive("", ClusterStatus(members=[MemberInfo(role=role, id=role, host="", pid=0) for role in NEEDED]), 0)
        self.wake = lambda: asyncio.get_running_loop().call_soon(self.answer)

    def answer(self):
        for message in [message for _, message in self.tick(0) if isinstance(message, Encode)]:
            self.asks.append(message.request)
            attempt = message.route.attempt
            ends = {attempt: OutputEnd(finish_reason="length", num_cached_tokens=0)} if self.ends else {}
            self.receive("", Accepted(attempt=attempt, num_prompt_tokens=1), 0)
            self.receive("", Output(attempts=[attempt], token_ids=[7], texts=["x"], ends=ends, extras={0: SCORED}), 0)


def call(bus, path, body=None):
    async def send():
        transport = httpx.ASGITransport(create_app(bus, GatewaySettings()))
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as http:
            return await http.request("POST" if body else "GET", path, json=body)

    return asyncio.run(send())


@pytest.mark.parametrize(
    ("path", "body"),
    [("completions", {"prompt": "a"}), ("chat/completions", {"messages": CHAT}), ("responses", {"input": "a"})],
)
def test_the_openai_routes(path, body):
    bus, path = Bus(), f"/v1/{path}"
    assert call(bus, path, {**body, "model": "second", "watermark": True}).json()["model"] == "second"
    assert call(bus, path, {**body, "model": "tgi"}).json()["model"] == "fake"
    refusal = call(bus, path, {**body, "model": "third"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "unknown_model")
    assert [(ask.model, ask.sampling.watermark) for ask in bus.asks] == [("second", True), (None, False)]


def test_tgis_route():
    bus = Bus()
    bodies = [{"inputs": "a", "parameters": {"adapter_id": name, "watermark": True}} for name in ("first", "third")]
    assert [call(bus, "/generate", body).status_code for body in bodies] == [200, 404]
    assert [(ask.model, ask.sampling.watermark) for ask in bus.asks] == [("first", True)]


def test_adapters_are_listed_under_their_parent():
    listed = [(each["id"], each.get("parent")) for each in call(Bus(), "/v1/models").json()["data"]]
    assert listed == [("fake", None), ("first", "fake"), ("second", "fake")]


def test_the_sdk_picks_an_adapter_and_holds_the_next_gateway_to_it():
    buses, ports = [Bus(ends=False), Bus()], free_ports(2)

    @asynccontextmanager
    async def port(index):
        opened = SdkServer(buses[index], GatewaySettings(zmq_port=ports[index]))
        try:
            yield
        finally:
            opened.close()

    async def scenario():
        async with port(1), AsyncClient([f"tcp://127.0.0.1:{each}" for each in ports]) as client:
            async with port(0):
                with pytest.raises(InvalidRequestError, match="no model third"):
                    await client.generate("a", model="third")
                pieces = aiter(client.stream("a", model="second", watermark=True, timeout=30))
                await anext(pieces)
            await anext(pieces)

    asyncio.run(scenario())
    ((first,), (second,)) = (bus.asks for bus in buses)
    assert (first.model, first.sampling.watermark, first.adapter_digest) == ("second", True, None)
    assert (second.model, second.output, second.adapter_digest) == ("second", [7], "2")


@pytest.mark.parametrize("later", [{"second": "2", "first": "retrained"}, {"second": "2"}])
def test_only_the_streams_of_an_adapter_that_has_changed_end(later):
    bus = Bus(ends=False)
    bus.wake = lambda: None
    for name in (None, "first", "second"):
        bus.open(InferenceRequest(prompt="a", model=name), lambda event: None, 0)
    bus.answer()
    bus.receive("", with_adapters(**later), 0)
    assert [request.ask.model for request in bus.requests] == [None, "second"]


def test_drafts_are_counted_after_their_attempt_has_ended():
    bus = Bus()
    bus.receive("", MetricEvent(attempt=1, event="drafted", num_draft_tokens=5, num_accepted_tokens=3), 0)
    metrics = call(bus, "/metrics").text
    assert "tokenbus_draft_tokens_total 5.0\n" in metrics
    assert "tokenbus_accepted_draft_tokens_total 3.0\n" in metrics
    assert "tokenbus_recoveries_total 0.0\n" in metrics
    assert "operator" not in metrics
