"""The SDK against a real server."""

import asyncio

import msgpack
import pytest
import zmq

from tests.servers import at_once, free_ports, until
from tokenbus import AsyncClient, Client, InvalidRequestError, RequestTimeoutError, TokenbusError, UnavailableError

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(real_server):
    with Client(real_server.sdk) as client:
        yield client
    until(lambda: real_server.status()["running"] == 0)


def test_threads_share_a_client_and_get_what_http_gets(real_server, client):
    replies = at_once(lambda seed: client.generate("Once", seed=seed, logit_bias={30: 2}), range(4))
    for seed, reply in enumerate(replies):
        choice = real_server.choice("Once", seed=seed, logit_bias={30: 2}, return_token_ids=True)
        assert reply.text == choice["text"]
        assert reply.token_ids == choice["token_ids"]
        assert reply.finish_reason == choice["finish_reason"]
        assert reply.usage.completion_tokens == len(reply.token_ids)


def test_the_async_client_gets_what_the_blocking_client_gets(real_server, client):
    async def scenario():
        async with AsyncClient(real_server.sdk) as async_client:
            texts = [piece.text async for piece in async_client.stream_chat(CHAT, seed=1, max_tokens=9)]
            return "".join(texts), await async_client.generate([1, 2, 3], seed=1)

    chat_text, reply = asyncio.run(scenario())
    assert chat_text == client.chat(CHAT, seed=1, max_tokens=9).text
    assert reply == client.generate([1, 2, 3], seed=1)


def test_cancelling_or_dropping_a_stream_ends_its_request(real_server, client):
    cancelled = client.stream("a", **ENDLESS)
    dropped = client.stream("b", **ENDLESS)
    until(lambda: real_server.status()["running"] == 2)
    cancelled.cancel()
    del dropped
    assert list(cancelled) == []
    until(lambda: real_server.status()["running"] == 0)


def test_cancelling_a_task_ends_its_request(real_server):
    async def scenario():
        async with AsyncClient(real_server.sdk) as client:
            task = asyncio.create_task(client.generate("a", **ENDLESS))
            await asyncio.to_thread(until, lambda: real_server.status()["running"])
            task.cancel()
            await asyncio.to_thread(until, lambda: not real_server.status()["running"])
            return task.cancelled()

    assert asyncio.run(scenario())


def test_a_timeout_raises(client):
    with pytest.raises(RequestTimeoutError):
        client.generate("a", timeout=0.2, **ENDLESS)


def test_closing_ends_open_calls_and_refuses_new_ones(client):
    stream = client.stream("a", **ENDLESS)
    client.close()
    with pytest.raises(TokenbusError, match="closed"):
        list(stream)
    with pytest.raises(TokenbusError, match="closed"):
        client.generate("a")


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("a", {"temprature": 1}, "temprature"),
        ([10**6], {}, "no token"),
        ("\ud800", {}, "surrogate"),
        ("a", {"seed": 2**64}, "range"),
    ],
)
def test_a_bad_request_raises_with_its_cause(client, prompt, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        client.generate(prompt, **fields)


def test_an_address_where_nothing_listens_is_named_in_the_error():
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    with (
        Client(address, connect_timeout=0.1) as client,
        pytest.raises(UnavailableError, match=f"{address}: nothing listens"),
    ):
        client.generate("a")


def test_the_client_passes_over_a_dead_address(real_server):
    with Client([f"tcp://127.0.0.1:{free_ports(1)[0]}", real_server.sdk], connect_timeout=0) as client:
        assert client.generate("a", max_tokens=1).finish_reason


def test_the_client_leaves_a_gateway_that_is_cut_off_from_its_bus(real_server, processes):
    cut_off = processes.gateway("gateway", "--bus", f"tcp://127.0.0.1:{free_ports(2)[0]}")
    until(lambda: "waiting for the scheduler" in cut_off.process.output())
    with Client([cut_off.sdk, real_server.sdk]) as client:
        assert client.generate("a", max_tokens=1, timeout=60).finish_reason


def test_the_documented_protocol_works_without_the_sdk(real_server):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 60_000
        socket.linger = 0
        socket.connect(real_server.sdk)

        def exchange(**command):
            socket.send(msgpack.packb(command))
            return msgpack.unpackb(socket.recv())

        assert exchange(type="ping")[0]["code"] == "no_lease"
        assert exchange(type="hello", version=2)[0]["code"] == "protocol"
        assert exchange(type="cancel", id="9" * 30)[0]["code"] == "protocol"
        assert exchange(type="nonsense")[0]["code"] == "protocol"
        assert exchange(type="hello", version=1) == [{"type": "welcome", "version": 1, "lease": 15}]
        request = {"prompt": "a", "sampling": {"max_tokens": 2, "ignore_eos": True}}
        replies = exchange(type="generate", id=7, request=request)
        while "finish_reason" not in replies[-1]:
            replies += msgpack.unpackb(socket.recv())
        assert [(reply["type"], reply["id"]) for reply in replies] == [("opened", 7), ("piece", 7), ("piece", 7)]
