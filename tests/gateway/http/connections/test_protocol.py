"""The limits on one connection: its headers, its body, its pipeline and its pace."""

import asyncio

import pytest

from tests.gateway.http.serving import HEALTH, PROMPT, STREAMED_PROMPT, in_event_loop, post, post_headers, serve, until
from tokenbus_common.settings import GatewaySettings

UNFINISHED_HEADERS = HEALTH.removesuffix(b"\r\n")


async def drip(client, byte):
    """Sends a byte at a time, well within any timeout, until the server has closed its side."""
    while not client.reader.at_eof() and not client.writer.is_closing():
        client.send(byte)
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(UNFINISHED_HEADERS + b"A: " + b"a" * (1 << 20) + b"\r\n\r\n", "32768 bytes", id="value"),
        pytest.param(b"GET /" + b"a" * 40_000, "32768 bytes", id="endless path"),
        pytest.param(UNFINISHED_HEADERS + b"A: b\r\n" * 200 + b"\r\n", "128 headers", id="count"),
        pytest.param(post_headers() + b"1\r\n{\r\n0\r\nA: " + b"a" * 70_000, "32768 bytes", id="endless trailer"),
    ],
)
@in_event_loop
async def test_oversized_headers_get_431(data, cause):
    async with serve() as frontend:
        client = await frontend.connect(data)
        response = await client.response()
        assert response.status == 431
        assert cause in response.cause
        assert await client.read_until_closed() == b""


@in_event_loop
async def test_the_limit_on_headers_is_exact_and_holds_for_each_request():
    async with serve(max_header_bytes=len(HEALTH)) as frontend:
        client = await frontend.connect()
        for _ in range(3):
            client.send(HEALTH)
            assert (await client.response()).status == 200
        client.send(HEALTH.replace(b"x", b"xx"))
        assert (await client.response()).status == 431


@in_event_loop
async def test_bytes_that_are_not_http_get_400():
    async with serve() as frontend:
        client = await frontend.connect(b"\x16\x03\x01 hello")
        response = await client.response()
        assert response.status == 400
        assert "not valid HTTP" in response.cause


@in_event_loop
async def test_a_silent_connection_is_closed():
    async with serve(header_timeout=0.05) as frontend:
        client = await frontend.connect()
        assert await client.read_until_closed() == b""


@in_event_loop
async def test_blank_lines_do_not_keep_an_idle_connection_open():
    async with serve(keep_alive_timeout=0.2) as frontend:
        client = await frontend.connect(HEALTH)
        assert (await client.response()).status == 200
        await drip(client, b"\r\n")


@pytest.mark.parametrize(
    ("start", "limit", "cause"),
    [(UNFINISHED_HEADERS + b"A: ", "header_timeout", "headers"), (post_headers(100_000), "body_timeout", "body")],
    ids=["headers", "body"],
)
@pytest.mark.parametrize("drips", [False, True], ids=["stalled", "dripping"])
@in_event_loop
async def test_a_slow_request_gets_408(start, limit, cause, drips):
    async with serve(**{limit: 0.2}) as frontend:
        client = await frontend.connect(start)
        response_task = asyncio.create_task(client.response())
        if drips:
            await drip(client, b"a")
        response = await response_task
        assert response.status == 408
        assert cause in response.cause
        assert "x-should-retry" not in response.headers


@in_event_loop
async def test_a_body_earns_no_long_pause_by_a_fast_start():
    async with serve(body_timeout=0.2) as frontend:
        client = await frontend.connect(post_headers(1_000_001) + b" " * 1_000_000)
        assert (await client.response()).status == 408


@in_event_loop
async def test_a_steady_body_may_take_longer_than_the_timeout():
    padding = b" " * 1024
    async with serve(body_timeout=0.5) as frontend:
        client = await frontend.connect(post_headers(40 * len(padding) + len(PROMPT)))
        for _ in range(40):
            client.send(padding)
            await asyncio.sleep(0.02)
        client.send(PROMPT)
        assert (await client.response()).status == 200


@in_event_loop
async def test_the_body_of_a_refused_request_is_not_read_for_ever():
    async with serve(settings=GatewaySettings(api_key=["key"]), body_timeout=0.3) as frontend:
        client = await frontend.connect(post_headers(1 << 40))
        assert (await client.response()).status == 401
        await drip(client, b" " * 4096)


@in_event_loop
async def test_no_timeout_runs_while_a_request_is_served():
    timeouts = {"header_timeout": 0.3, "body_timeout": 0.3, "keep_alive_timeout": 0.3}
    async with serve(finishes=False, **timeouts) as frontend:
        client = await frontend.connect(post(PROMPT))
        await until(lambda: frontend.table.tokenizer_inputs)
        await asyncio.sleep(0.5)
        (request,) = frontend.table.requests
        frontend.table.send_token(request.route.attempt, is_last=True)
        assert (await client.response()).status == 200


@pytest.mark.parametrize(("num_spaces", "status"), [(10, 200), (100, 413)])
@in_event_loop
async def test_the_chunks_of_a_body_are_counted(num_spaces, status):
    chunks = b"1\r\n \r\n" * num_spaces + b"%x\r\n%b\r\n0\r\n\r\n" % (len(PROMPT), PROMPT)
    async with serve(max_body_chunks=50) as frontend:
        client = await frontend.connect(post_headers() + chunks)
        assert (await client.response()).status == status


@in_event_loop
async def test_pipelined_requests_are_answered_in_order():
    async with serve() as frontend:
        client = await frontend.connect((post(PROMPT) + post(b"{}") + HEALTH) * 5)
        assert [(await client.response()).status for _ in range(15)] == [200, 400, 200] * 5


@pytest.mark.parametrize("rest", [HEALTH * 1000, b"not HTTP"], ids=["too many", "invalid"])
@in_event_loop
async def test_a_bad_pipeline_closes_the_connection_after_the_current_response(rest):
    async with serve() as frontend:
        client = await frontend.connect(post(PROMPT) + rest)
        response = await client.response()
        assert response.status == 200
        assert response.headers["connection"] == "close"
        assert await client.read_until_closed() == b""


@in_event_loop
async def test_a_disconnect_cancels_a_request_that_has_others_behind_it():
    async with serve(finishes=False) as frontend:
        client = await frontend.connect(post(STREAMED_PROMPT) + HEALTH)
        assert (await client.response()).status == 200
        client.writer.close()
        await until(lambda: not frontend.table.requests)
