"""The limits that connections share: their number, and the bytes of the bodies that they are sending."""

import asyncio
import resource
import ssl

import pytest

from tests.gateway.http.certificate import save_certificate
from tests.gateway.http.serving import HEALTH, PROMPT, STREAMED_PROMPT, in_event_loop, post, post_headers, serve, until
from tokenbus_common.settings import GatewaySettings

TWO_REQUESTS = GatewaySettings(max_concurrent_requests=2)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return save_certificate(tmp_path_factory.mktemp("tls"))


async def stall_upload(frontend, num_bytes):
    client = await frontend.connect(post_headers(num_bytes + len(PROMPT)) + b" " * num_bytes)
    await frontend.http.get("/health")  # by this reply, the server has read the upload
    return client


@pytest.mark.parametrize("size", [0, 30_000], ids=["small", "as large"])
@in_event_loop
async def test_stalled_bodies_give_way_to_a_new_one(size):
    async with serve(max_buffered_body_bytes=60_000) as frontend:
        oldest = await stall_upload(frontend, 30_000)
        newer = await stall_upload(frontend, 30_000)
        honest = await frontend.connect(post(b" " * size + PROMPT)[:-1])
        refusal = await oldest.response()
        assert refusal.status == 429
        assert refusal.headers["retry-after"] == "1"
        assert "60000 bytes" in refusal.cause
        honest.send(PROMPT[-1:])
        assert (await honest.response()).status == 200
        if not size:
            newer.send(PROMPT)
            assert (await newer.response()).status == 200


@in_event_loop
async def test_a_small_slow_body_outlasts_large_stalled_ones():
    async with serve(max_buffered_body_bytes=60_000) as frontend:
        small = await stall_upload(frontend, 1)
        large = [await stall_upload(frontend, 25_000) for _ in range(3)]
        assert (await large[0].response()).status == 429
        small.send(PROMPT)
        assert (await small.response()).status == 200


@in_event_loop
async def test_bodies_that_have_ended_or_were_abandoned_no_longer_count():
    async with serve(max_buffered_body_bytes=60_000) as frontend:
        waiting = await stall_upload(frontend, 20_000)
        for _ in range(3):
            abandoned = await stall_upload(frontend, 30_000)
            abandoned.writer.close()
            finished = await stall_upload(frontend, 1)
            finished.send(PROMPT + post(b" " * 30_000 + PROMPT))
            assert [(await finished.response()).status for _ in range(2)] == [200, 200]
        waiting.send(PROMPT)
        assert (await waiting.response()).status == 200


@in_event_loop
async def test_pipelined_bodies_count_too():
    async with serve(finishes=False, max_buffered_body_bytes=60_000) as frontend:
        client = await frontend.connect(post(PROMPT) + post(b" " * 25_000 + PROMPT) * 3)
        await until(lambda: frontend.table.tokenizer_inputs)
        await frontend.http.get("/health")
        (request,) = frontend.table.requests
        frontend.table.send_token(request.route.attempt, is_last=True)
        assert (await client.response()).headers["connection"] == "close"


@in_event_loop
async def test_at_the_limit_the_connection_that_has_waited_longest_is_closed():
    async with serve(finishes=False, settings=TWO_REQUESTS, num_spare_connections=1) as frontend:
        stream = await frontend.connect(post(STREAMED_PROMPT))
        assert (await stream.response()).status == 200
        oldest = await frontend.connect(HEALTH)
        await oldest.response()
        newer = await frontend.connect(HEALTH)
        await newer.response()

        assert (await frontend.http.get("/health")).status_code == 200
        assert await oldest.read_until_closed() == b""
        newer.send(HEALTH)
        assert (await newer.response()).status == 200
        assert len(frontend.table.requests) == 1


@in_event_loop
async def test_a_connection_is_refused_while_all_others_are_being_served():
    async with serve(finishes=False, settings=TWO_REQUESTS, num_spare_connections=0) as frontend:
        streams = [await frontend.connect(post(STREAMED_PROMPT)) for _ in range(2)]
        await until(lambda: len(frontend.table.requests) == 2)
        refused = await frontend.connect()
        assert await refused.read_until_closed() == b""

        streams[0].writer.close()
        await until(lambda: len(frontend.table.requests) == 1)
        assert (await frontend.http.get("/health")).status_code == 200


@in_event_loop
async def test_a_burst_of_silent_connections_leaves_only_the_limit_open():
    async with serve(settings=TWO_REQUESTS, num_spare_connections=2) as frontend:
        clients = await asyncio.gather(*(frontend.connect() for _ in range(50)))
        await until(lambda: sum(not client.reader.at_eof() for client in clients) == 4)
        assert (await frontend.http.get("/health")).status_code == 200


@in_event_loop
async def test_the_connections_take_only_a_share_of_the_limit_on_open_files(monkeypatch):
    file_limits = [(4, 8)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: file_limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: file_limits.append(limits))
    async with serve() as frontend:
        assert file_limits == [(4, 8), (8, 8)]
        clients = [await frontend.connect() for _ in range(10)]
        await until(lambda: sum(not client.reader.at_eof() for client in clients) == 6)


@in_event_loop
async def test_a_stalled_tls_handshake_is_closed(certificate):
    async with serve(settings=GatewaySettings(ssl_certfile=certificate), handshake_timeout=0.05) as frontend:
        client = await frontend.connect(b"\x16\x03\x01")
        assert await client.read_until_closed() == b""


@in_event_loop
async def test_tls_handshakes_count_as_connections(certificate):
    settings = GatewaySettings(ssl_certfile=certificate, max_concurrent_requests=2)
    async with serve(settings=settings, num_spare_connections=0, handshake_timeout=60) as frontend:
        stalled = [await frontend.connect() for _ in range(2)]
        honest = await frontend.connect(post(PROMPT), ssl=ssl.create_default_context(cafile=certificate))
        assert (await honest.response()).status == 200
        assert await stalled[0].read_until_closed() == b""

        honest.send(b"GET /" + b"a" * 40_000)
        assert (await honest.response()).status == 431
