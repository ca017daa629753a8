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
        assert [reply.text, reply.token_ids, reply.finish_reason] == [
            choice[key] for key in ("text", "token_ids", "finish_reason")
        ]
        assert reply.usage.completion_tokens == len(reply.token_ids)


def test_the_async_client_says_the_same(real_server, client):
    async def ask():
        async with AsyncClient(real_server.sdk) as other:
            pieces = [piece.text async for piece in other.stream_chat(CHAT, seed=1, max_tokens=9)]
            return "".join(pieces), await other.generate([1, 2, 3], seed=1)

    assert asyncio.run(ask()) == (client.chat(CHAT, seed=1, max_tokens=9).text, client.generate([1, 2, 3], seed=1))


def test_cancelling_or_dropping_a_stream_ends_its_request(real_server, client):
    cancelled, dropped = client.stream("a", **ENDLESS), client.stream("b", **ENDLESS)
    until(lambda: real_server.status()["running"] == 2)
    cancelled.cancel()
    del dropped
    assert list(cancelled) == []
    until(lambda: real_server.status()["running"] == 0)


def test_cancelling_a_task_ends_its_request(real_server):
    async def ask():
        async with AsyncClient(real_server.sdk) as client:
            task = asyncio.create_task(client.generate("a", **ENDLESS))
            await asyncio.to_thread(until, lambda: real_server.status()["running"])
            task.cancel()
            await asyncio.to_thread(until, lambda: not real_server.status()["running"])
            return task.cancelled()

    assert asyncio.run(ask())


def test_a_timeout_raises(client):
    with pytest.raises(RequestTimeoutError):
        client.generate("a", timeout=0.2, **ENDLESS)


def test_closing_ends_open_calls_and_refuses_new_ones(client):
    stream = client.stream("a", **ENDLESS)
    client.close()
    for call in (lambda: list(stream), lambda: client.generate("a")):
        with pytest.raises(TokenbusError, match="closed"):
            call()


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


def test_with_no_server_it_says_so():
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    with (
        Client(address, connect_timeout=0.1) as client,
        pytest.raises(UnavailableError, match=f"{address}: nothing listens"),
    ):
        client.generate("a")


def test_it_passes_over_a_dead_address(real_server):
    with Client([f"tcp://127.0.0.1:{free_ports(1)[0]}", real_server.sdk], connect_timeout=0) as client:
        assert client.generate("a", max_tokens=1).finish_reason


def test_it_leaves_a_gateway_that_is_cut_off_from_its_bus(real_server, processes):
    lone = processes.gateway("gateway", "--bus", f"tcp://127.0.0.1:{free_ports(2)[0]}")
    until(lambda: "waiting for the scheduler" in lone.process.output())
    with Client([lone.sdk, real_server.sdk]) as client:
        assert client.generate("a", max_tokens=1, timeout=60).finish_reason


def test_the_documented_protocol_works_without_the_sdk(real_server):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 60_000, 0
        socket.connect(real_server.sdk)

        def ask(**message):
            socket.send(msgpack.packb(message))
            return msgpack.unpackb(socket.recv())

        assert ask(type="ping")[0]["code"] == "no_lease"
        assert ask(type="hello", version=2)[0]["code"] == "protocol"
        assert ask(type="cancel", id="9" * 30)[0]["code"] == "protocol"
        assert ask(type="nonsense")[0]["code"] == "protocol"
        assert ask(type="hello", version=1) == [{"type": "welcome", "version": 1, "lease": 15}]
        replies = ask(type="generate", id=7, request={"prompt": "a", "sampling": {"max_tokens": 2, "ignore_eos": True}})
        while "finish_reason" not in replies[-1]:
            replies += msgpack.unpackb(socket.recv())
        assert [(reply["type"], reply["id"]) for reply in replies] == [("opened", 7), ("piece", 7), ("piece", 7)]
