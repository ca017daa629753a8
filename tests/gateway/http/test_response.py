"""What a client sees when the gateway is full, when it reads too slowly, or when its reply is slow to come."""

import asyncio
import json
import socket

import pytest

from tests.gateway.http.serving import STREAMED_PROMPT, in_event_loop, post, serve, until
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http import response as response_module

LONG_TEXT = "x" * (1 << 20)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a", "stream": True}),
        ("/generate", {"inputs": "a"}),
    ],
)
@in_event_loop
async def test_a_request_past_the_limit_gets_429_until_another_has_ended(path, body):
    async with serve(finishes=False, settings=GatewaySettings(max_concurrent_requests=1)) as frontend:
        first = await frontend.connect(post(STREAMED_PROMPT))
        await first.response()
        refusal = await frontend.http.post(path, json=body)
        assert refusal.status_code == 429
        assert refusal.headers["Retry-After"] == "1"
        assert "1 requests are open" in refusal.text

        first.writer.close()
        await until(lambda: not frontend.table.requests)
        frontend.table.finishes = True
        assert (await frontend.http.post(path, json=body)).status_code == 200


@in_event_loop
async def test_a_key_at_its_limit_gets_429_and_another_key_is_served():
    settings = GatewaySettings(api_key=["first", "second"], max_concurrent_requests_per_key=1)
    async with serve(finishes=False, settings=settings) as frontend:

        async def open_stream(key):
            header = f"\r\nAuthorization: Bearer {key}\r\n".encode()
            client = await frontend.connect(post(STREAMED_PROMPT).replace(b"\r\n", header, 1))
            return (await client.response()).status

        assert [await open_stream(key) for key in ("first", "first", "second")] == [200, 429, 200]


async def open_unread_stream(frontend):
    """Returns the client, and the attempt that feeds its stream."""
    client = await frontend.connect(post(STREAMED_PROMPT))
    await client.response()
    client.writer.transport.pause_reading()
    (request,) = frontend.table.requests
    return client, request.route.attempt


@in_event_loop
async def test_a_stream_ends_with_an_error_once_its_reader_is_too_far_behind(monkeypatch):
    monkeypatch.setattr(response_module, "MAX_UNSENT_CHUNKS", 4)
    async with serve(finishes=False) as frontend:
        client, attempt = await open_unread_stream(frontend)
        # The server gets to write after each token, so only a full socket can make tokens pile up.
        for _ in range(100):
            frontend.table.send_token(attempt, LONG_TEXT)
            await asyncio.sleep(0.001)
        assert not frontend.table.requests

        client.writer.transport.resume_reading()
        received = bytearray()
        while b"[DONE]" not in received[-100:]:
            received += await client.reader.read(1 << 20)
        error_event = received.rsplit(b"data: ", 2)[1]
        assert json.loads(error_event)["error"]["message"] == "the client has fallen 4 tokens behind"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
@in_event_loop
async def test_a_client_that_reads_nothing_is_disconnected():
    async with serve(finishes=False, send_timeout=0.2) as frontend:
        _, attempt = await open_unread_stream(frontend)
        for _ in range(16):
            frontend.table.send_token(attempt, LONG_TEXT)
        await until(lambda: not frontend.table.requests)


@in_event_loop
async def test_a_silent_stream_of_messages_is_pinged_until_it_goes_on(monkeypatch):
    monkeypatch.setattr(response_module, "PING_SECONDS", 0.01)
    body = {"max_tokens": 5, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    async with serve(finishes=False) as frontend, frontend.http.stream("POST", "/v1/messages", json=body) as response:
        names = []
        async for line in response.aiter_lines():
            if line.startswith("event: "):
                names.append(line.removeprefix("event: "))
                if names[-1] == "ping" and names.count("ping") == 2:
                    (request,) = frontend.table.requests
                    frontend.table.send_token(request.route.attempt, is_last=True)
    assert names[0] == "message_start"
    assert names.count("ping") >= 2
    assert names[-1] == "message_stop"
