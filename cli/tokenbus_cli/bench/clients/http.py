"""HTTP requests, each on a connection of its own, since llama.cpp's server drops a connection after a stream.

The body goes from the socket's callback straight to its reader, so no task wakes for a token.
"""

import asyncio
import os
import ssl
from collections.abc import Callable
from urllib.parse import quote, urlsplit

import httptools

from tokenbus_cli.bench.clients.interface import ReplyError

MAX_ERROR_BODY_BYTES = 4096


class HttpStatusError(ReplyError):
    """The server has answered with a status other than 200."""


class HttpEndpoint:
    """The /v1 routes of one server."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        base_path = parts.path.rstrip("/").removesuffix("/v1")
        self._root = quote(base_path, safe="/%:@") + "/v1"
        self._headers = f"Host: {parts.netloc}\r\nUser-Agent: tokenbus-bench\r\nConnection: close\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"

    async def request(self, route: str, body: bytes | None, on_body: Callable[[bytes], None]) -> None:
        """A POST, or a GET if there is no body. `on_body` gets each part of the answer, and may raise ReplyError."""
        response = _Response(on_body)
        loop = asyncio.get_running_loop()
        try:
            transport, _ = await loop.create_connection(lambda: response, self._host, self._port, ssl=self._tls)
        except OSError as error:
            raise ReplyError(f"cannot connect: {_describe(error)}") from None
        try:
            if not transport.is_closing():
                transport.write(self._encode(route, body))
            if failure := await response.ended:
                raise failure
        finally:
            transport.abort()

    def _encode(self, route: str, body: bytes | None) -> bytes:
        if not body:
            return f"GET {self._root}/{route} HTTP/1.1\r\n{self._headers}\r\n".encode()
        headers = f"{self._headers}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        return f"POST {self._root}/{route} HTTP/1.1\r\n{headers}\r\n".encode() + body


def _describe(error: OSError) -> str:
    """The errors of TLS and of name lookup have numbers of their own, which are no errno."""
    if error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno)
    return str(error)


class _Response(asyncio.Protocol):
    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.ended: asyncio.Future[ReplyError | None] = asyncio.get_running_loop().create_future()
        self._on_body = on_body
        self._status = 0
        self._error_body = b""
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            cause = error.__context__  # the parser wraps what a callback raises
            self._end(cause if isinstance(cause, ReplyError) else ReplyError("the answer is not HTTP"))

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status == 200:
            self._on_body(body)
        else:
            self._error_body = (self._error_body + body)[:MAX_ERROR_BODY_BYTES]

    def on_message_complete(self) -> None:
        if self._status == 200:
            self._end(None)
        elif self._status > 200:  # a 1xx status is followed by the real answer
            self._end(HttpStatusError(f"HTTP {self._status} {self._error_body.decode(errors='replace')}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()  # a body may end with its connection, and its reader knows whether it is whole
        self._end(ReplyError("the connection closed with no HTTP answer"))
        del self._parser  # the reference cycle would keep the reply until a full garbage collection

    def _end(self, failure: ReplyError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
