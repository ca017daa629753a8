"""The HTTP frontend in the test's own event loop, and a client that sends raw bytes."""

import asyncio
import functools
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import msgpack
import uvloop

from tests.gateway.fakes import AnsweringTable
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.app import create_app
from tokenbus_gateway.http.connections.limits import ConnectionLimits
from tokenbus_gateway.http.connections.server import LISTEN_BACKLOG, HttpServer
from tokenbus_gateway.listener import listen

TEST_TIMEOUT_SECONDS = 20  # below the default header and body timeouts, so that only a test's own limits can expire
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
PROMPT = b'{"prompt": "a"}'
STREAMED_PROMPT = b'{"prompt": "a", "stream": true}'


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), TEST_TIMEOUT_SECONDS))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def post_headers(content_length=None):
    """The start of a completion request. Without a length, the body is chunked."""
    framing = "Transfer-Encoding: chunked" if content_length is None else f"Content-Length: {content_length}"
    return f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n{framing}\r\n\r\n".encode()


def post(body):
    return post_headers(len(body)) + body


def events_of(response):
    """The JSON of each server-sent event."""
    return [
        json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line.startswith("data: {")
    ]


@dataclass
class RawResponse:
    status: int
    headers: dict
    body: bytes

    @property
    def cause(self):
        return json.loads(self.body)["error"]["message"]


@dataclass
class RawClient:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, data):
        self.writer.write(data)

    async def response(self):
        """The next response. The body of a stream is left unread."""
        status_line, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.lower().split(": ", 1) for line in lines)
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        return RawResponse(int(status_line.split()[1]), headers, body)

    async def read_until_closed(self):
        try:
            return await self.reader.read()
        except ConnectionResetError:
            return b""


class Frontend:
    def __init__(self, table, port):
        self.table = table
        self.port = port
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=None)
        self.raw_clients = []

    async def converted(self, path, body):
        """Posts a body that must be served. Returns its request as a tokenizer reads it, and the ignored names."""
        response = await self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        packed = encode(self.table.tokenizer_inputs[-1])
        request = InferenceRequest.model_validate(msgpack.unpackb(packed, strict_map_key=False))
        return request, set(filter(None, response.headers.get("x-tokenbus-ignored", "").split(", ")))

    async def answered_with(self, path, body, chunks):
        """Posts a body, and returns the response that those chunks make. The table must not finish replies itself."""
        self.table.wake = lambda: None
        response_task = asyncio.create_task(self.http.post(path, json=body))
        await until(lambda: self.table.requests)
        (request,) = self.table.requests
        self.table.tick(0)
        for chunk in chunks:
            request.listener(chunk)
        return await response_task

    async def connect(self, data=b"", ssl=None):
        client = RawClient(*await asyncio.open_connection("127.0.0.1", self.port, ssl=ssl))
        self.raw_clients.append(client)
        if data:
            client.send(data)
        return client


@asynccontextmanager
async def serve(*, finishes=True, settings=None, **limits):
    """Serves an AnsweringTable on a free port. `limits` are fields of ConnectionLimits."""
    settings = settings or GatewaySettings()
    table = AnsweringTable(finishes, settings)
    listener = listen("127.0.0.1", 0, flag="--port", backlog=LISTEN_BACKLOG)
    server = HttpServer(create_app(table), listener, settings, ConnectionLimits(**limits))
    server_task = asyncio.create_task(server.serve_until_stopped())
    frontend = Frontend(table, listener.getsockname()[1])
    try:
        await until(lambda: server.started)
        yield frontend
    finally:
        await frontend.http.aclose()
        for client in frontend.raw_clients:
            client.writer.transport.abort()
        server.stop()
        await server_task
