"""Which requests get the model's sampling defaults, on every route and on every attempt."""

import random

import httpx
import pytest

from tests.gateway.fakes import AnsweringTable, OneBusTable, cluster_status, sdk_port
from tests.gateway.http.serving import in_event_loop
from tests.gateway.test_core import HELLO, sent, start_reply
from tests.model_info import MODEL_INFO, WELCOME
from tokenbus import AsyncClient
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.app import create_app

DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
WITH_DEFAULTS = WELCOME.model_copy(update={"model": MODEL_INFO.model_copy(update={"sampling_defaults": DEFAULTS})})
GIVEN = {"temperature": None, "top_p": 1}  # Null leaves a field out, and a value counts even if it is OpenAI's default.
MESSAGES = [{"role": "user", "content": "Hello"}]


def settings_of(request):
    return request.sampling.temperature, request.sampling.top_k, request.sampling.top_p


@pytest.fixture
def table():
    table = AnsweringTable()
    table.receive("", WITH_DEFAULTS, 0)
    return table


async def post(table, path, body):
    transport = httpx.ASGITransport(create_app(table))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return (await client.post(path, json=body)).raise_for_status().json()


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/completions", {"prompt": "a", "n": 2, "seed": 1, **GIVEN}, (0.6, 20, 1)),
        ("/v1/chat/completions", {"messages": MESSAGES, **GIVEN}, (0.6, 20, 1)),
        ("/v1/responses", {"input": "a", **GIVEN}, (0.6, 20, 1)),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1, **GIVEN}, (0.6, 20, 1)),
        ("/generate", {"inputs": "a", "parameters": {"do_sample": True}}, (1, 0, 1)),
    ],
)
@in_event_loop
async def test_the_fields_that_a_body_leaves_out(table, path, body, expected):
    await post(table, path, body)
    assert set(map(settings_of, table.tokenizer_inputs)) == {expected}


@in_event_loop
async def test_a_response_reports_the_settings_that_it_was_sampled_with(table):
    response = await post(table, "/v1/responses", {"input": "a", **GIVEN})
    assert (response["temperature"], response["top_p"]) == (0.6, 1)


@in_event_loop
async def test_the_fields_that_an_sdk_call_leaves_out(table):
    async with sdk_port(table) as address, AsyncClient(address) as client:
        await client.generate("a", **GIVEN)
    assert list(map(settings_of, table.tokenizer_inputs)) == [(0.6, 20, 1)]


def test_a_reply_goes_on_under_the_same_defaults_and_under_no_others():
    table = OneBusTable(GatewaySettings(), random.Random(0), 0)
    events = []
    table.open(HELLO, events.append, 0)  # before the gateway knows the model

    def join_scheduler(welcome):
        table.reset(0)
        table.receive("", welcome, 0)
        table.receive("", cluster_status(), 0)

    join_scheduler(WITH_DEFAULTS)
    first = start_reply(table)
    assert settings_of(first.request) == (0.6, 20, 0.9)
    join_scheduler(WITH_DEFAULTS)
    (second,) = sent(table, Encode)
    assert (second.request.sampling, second.request.output) == (first.request.sampling, [7])
    join_scheduler(WELCOME)
    table.tick(0)
    assert events[-1].code == "unavailable"
