"""A tenant's limits on open requests and on tokens a minute, and the room that it must leave to others."""

import random
import time

import anthropic
import openai
import pytest

from tests.gateway.fakes import AnsweringTable, OneBusTable, cluster_status, sdk_port
from tests.gateway.http.serving import in_event_loop, serve
from tests.model_info import with_adapters
from tokenbus import AsyncClient, OverloadedError
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.output import Output
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_common.protocol.scheduling import Accepted
from tokenbus_common.settings import GatewaySettings, TenantSettings
from tokenbus_gateway import admission
from tokenbus_gateway.request import Caller

CHAT = [{"role": "user", "content": "a"}]


def configure(table, now=0, **tenants):
    settings = {name: TenantSettings(**{"keys": [name]} | fields) for name, fields in tenants.items()}
    table.apply(table.plan.model_copy(update={"tenants": settings}), now)
    return table


def new_table(**settings):
    table = OneBusTable(GatewaySettings(**settings), random.Random(0), 0)
    table.receive("", with_adapters(), 0)
    table.receive("", cluster_status(), 0)
    return table


def open_request(table, tenant="a", now=0, num_prompt_tokens=10, max_tokens=10, **fields):
    inputs = InferenceRequest(prompt=[1] * num_prompt_tokens, sampling=SamplingParams(max_tokens=max_tokens), **fields)
    return table.open(inputs, lambda event: None, now, Caller(tenant))


def fill(table, tenant="a", **fields):
    """Opens requests until one is refused. Returns how many were not, and the refusal."""
    for num_opened in range(1000):
        try:
            open_request(table, tenant, **fields)
        except RequestError as error:
            if error.code != "overloaded":
                raise
            return num_opened, error
    pytest.fail("nothing was refused")


def use_tokens(table, num_prompt_tokens, num_reply_tokens, now=0):
    """A request whose estimate is 20 tokens, and which is cancelled after it has used these."""
    request = open_request(table, now=now)
    table.tick(now)
    attempt = request.route.attempt
    table.receive("", Accepted(attempt=attempt, num_prompt_tokens=num_prompt_tokens), now)
    for _ in range(num_reply_tokens):
        table.receive("", Output(attempts=[attempt], token_ids=[7], texts=["x"], ends={}, extras={}), now)
    table.cancel(request)


def test_the_flag_is_the_default_and_counts_outlive_a_change():
    table = configure(new_table(max_concurrent_requests_per_key=2), a={"max_concurrent_requests": 3}, b={})
    assert [fill(table, name)[0] for name in "ab"] == [3, 2]
    configure(table, a={"max_concurrent_requests": 4, "keys": ["new"]}, b={})
    assert [fill(table, name)[0] for name in "ab"] == [1, 0]


def test_tenants_without_limits_leave_requests_to_others():
    table = configure(new_table(max_concurrent_requests=64), a={}, b={}, c={})
    assert [fill(table, name)[0] for name in "abc"] == [48, 12, 3]


def test_a_tenant_leaves_memory_to_others(monkeypatch):
    monkeypatch.setattr(admission, "MAX_OPEN_REQUEST_BYTES", 100_000)
    table = configure(new_table(), a={}, b={})
    assert "memory" in str(fill(table, "a", num_prompt_tokens=100)[1])
    assert fill(table, "b", num_prompt_tokens=100)[0] >= 2


def test_a_burst_stops_at_the_limit():
    table = configure(new_table(), a={"tokens_per_minute": 110})
    assert fill(table)[0] == 6  # of 20 tokens each


@pytest.mark.parametrize(("num_prompt_tokens", "num_reply_tokens"), [(88, 2), (5, 85), (40, 50)])
def test_retry_after_is_when_the_used_tokens_have_drained(num_prompt_tokens, num_reply_tokens):
    table = configure(new_table(), a={"tokens_per_minute": 60})
    use_tokens(table, num_prompt_tokens, num_reply_tokens, now=1000)
    configure(table, now=1000, a={"tokens_per_minute": 60, "keys": ["new"]})
    assert fill(table, now=1000)[1].retry_after == 31
    assert fill(table, now=1029)[0] == 0
    assert fill(table, now=1031)[0] == 1


def test_a_begun_stream_passes_both_limits():
    table = configure(new_table(), a={"tokens_per_minute": 10, "max_concurrent_requests": 1})
    assert fill(table)[0] == 1
    assert open_request(table, output=[7]) in table.requests


def test_claiming_a_begun_stream_is_no_way_around_the_limit_on_tokens():
    table = configure(new_table(), a={"tokens_per_minute": 10})
    for _ in range(3):
        open_request(table, output=[7])
    with pytest.raises(RequestError, match="10 tokens a minute"):
        open_request(table, output=[7])


@in_event_loop
async def test_the_choices_of_a_request_larger_than_the_limit_are_admitted_together():
    async with serve() as frontend:
        configure(frontend.table, a={"tokens_per_minute": 2})
        body = {"prompt": ["a"] * 5, "max_tokens": 1}
        response = await frontend.http.post("/v1/completions", json=body, headers={"Authorization": "Bearer a"})
        assert len(response.json()["choices"]) == 5
        refusal = await frontend.http.post("/v1/completions", json=body, headers={"Authorization": "Bearer a"})
        assert refusal.status_code == 429
        assert int(refusal.headers["Retry-After"]) > 60


@pytest.mark.slow
@pytest.mark.parametrize("library", ["openai", "anthropic"])
@in_event_loop
async def test_one_retry_is_enough_for_a_client_that_obeys_retry_after(library):
    async with serve() as frontend:
        table = configure(frontend.table, a={"tokens_per_minute": 60})
        url = f"http://127.0.0.1:{frontend.port}"
        if library == "openai":
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="a", max_retries=1)
            create = client.chat.completions.with_raw_response.create
        else:
            client = anthropic.AsyncAnthropic(base_url=url, api_key="a", max_retries=1)
            create = client.messages.with_raw_response.create
        async with client:
            table.admission._buckets["a"].add(63, time.monotonic())
            response = await create(model="first", messages=CHAT, max_tokens=1)
        assert response.retries_taken == 1


@pytest.mark.slow
@in_event_loop
async def test_the_sdk_raises_for_one_call_and_waits_in_a_batch():
    table = configure(AnsweringTable(), a={"tokens_per_minute": 600})
    async with sdk_port(table) as address, AsyncClient(address, api_key="a") as client:
        table.admission._buckets["a"].add(620, time.monotonic())
        with pytest.raises(OverloadedError) as raised:
            await client.generate("a", max_tokens=1)
        assert raised.value.retry_after >= 1
        assert [reply.text for reply in await client.batch(["a"] * 3, max_tokens=1)] == ["x"] * 3
