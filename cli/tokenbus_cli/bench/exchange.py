"""One HTTP request on a connection of its own: llama.cpp's server drops a connection after a stream.

The body goes from the socket's callback straight to its reader, so no task wakes for a token.
"""

import asyncio
import os
import ssl
from collections.abc import Callable
from urllib.parse import quote, urlsplit

import httptools

from tokenbus_cli.bench.interface import ReplyError

MAX_REFUSAL_BYTES = 4096


class RefusedError(ReplyError):
    """The server has answered, with a status other than 200."""


class Origin:
    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host, self._port = parts.hostname or "", parts.port or (443 if self._tls else 80)
        self._root = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@") + "/v1"
        self._headers = f"Host: {parts.netloc}\r\nUser-Agent: tokenbus-bench\r\nConnection: close\r\n"
        self._headers += f"Authorization: Bearer {api_key}\r\n" if api_key else ""

    async def exchange(self, route: str, body: bytes | None, read: Callable[[bytes], None]) -> None:
        """A POST, or with no body a GET. `read` may raise ReplyError."""
        head = f"{'POST' if body else 'GET'} {self._root}/{route} HTTP/1.1\r\n{self._headers}"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n" if body else ""
        loop, response = asyncio.get_running_loop(), _Response(read)
        try:
            transport, _ = await loop.create_connection(lambda: response, self._host, self._port, ssl=self._tls)
        except OSError as error:
            plain = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
            raise ReplyError(f"cannot connect: {os.strerror(error.errno or 0) if plain else error}") from None
        try:
            if not transport.is_closing():
                transport.write(f"{head}\r\n".encode() + (body or b""))
            if failure := await response.ended:
                raise failure
        finally:
            transport.abort()


class _Response(asyncio.Protocol):
    def __init__(self, read: Callable[[bytes], None]) -> None:
        self.ended: asyncio.Future[ReplyError | None] = asyncio.get_running_loop().create_future()
        self._read, self._status, self._refusal = read, 0, b""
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
            self._read(body)
        else:
            self._refusal = (self._refusal + body)[:MAX_REFUSAL_BYTES]

    def on_message_complete(self) -> None:
        if self._status >= 200:
            refusal = f"HTTP {self._status} {self._refusal.decode(errors='replace')}"
            self._end(None if self._status == 200 else RefusedError(refusal))

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()  # a body may end with its connection; its reader knows whether it is whole
        self._end(ReplyError("the connection closed with no HTTP answer"))
        del self._parser  # a cycle, which would keep the reply until a full collection

    def _end(self, failure: ReplyError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
