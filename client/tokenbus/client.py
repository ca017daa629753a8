"""The clients, blocking and asynchronous, and their streams."""

import asyncio
import math
import queue
import re
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import msgpack

from tokenbus.dispatcher import Call, Dispatcher, Event
from tokenbus.errors import InvalidRequestError, TokenbusError
from tokenbus.piece import Piece, join

MAX_REQUEST_BYTES = 15 << 20  # the gateway's limit, less room for the tokens of a reply that is continued

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class _Connection:
    def __init__(
        self,
        address: str | Sequence[str] = "tcp://127.0.0.1:5555",
        *,
        server_key: str | None = None,
        connect_timeout: float = 3.0,
        reconnect_timeout: float = 60.0,
    ) -> None:
        """Connects on first use.

        Args:
            address: A gateway, or several to fail over between, in the order of preference.
            server_key: The text of sdk.pub, where the gateways have an --sdk-key.
            connect_timeout: Seconds for which a new call looks for a gateway.
            reconnect_timeout: Seconds for which a call that has lost its gateway looks for another.
        """
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses or not all(
            re.fullmatch(r"tcp://(\w[\w.-]*|\[[\w:.%]+\]):\d{1,5}", each) for each in addresses
        ):
            raise ValueError(f"an address must look like tcp://127.0.0.1:5555, not {address!r}")
        key = None if server_key is None else server_key.strip().encode()
        if key is not None and len(key) != 40:
            raise ValueError("server_key must be the 40 characters in sdk.pub")
        self._connect_timeout = connect_timeout
        self._dispatcher = Dispatcher(addresses, key, reconnect_timeout)
        weakref.finalize(self, self._dispatcher.close)

    def _call(self, request: dict[str, Any], timeout: float | None, deliver: Callable[[Event], None]) -> Call:
        if request["sampling"].get("seed") is None:  # another gateway must be able to go on with the same text
            request["sampling"]["seed"] = secrets.randbits(63)
        try:
            packed = msgpack.packb(request)
            request = msgpack.unpackb(packed, strict_map_key=False)  # a copy that the caller cannot change
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequestError(f"the request cannot be sent: {error}") from None
        if len(packed) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(f"the request has {len(packed)} bytes; the limit is {MAX_REQUEST_BYTES}")
        now = time.monotonic()
        deadline = math.inf if timeout is None else now + timeout
        call = Call(request, deliver, deadline, now + self._connect_timeout)
        self._dispatcher.submit(call)
        return call


class _Pieces:
    _open = False

    def _start(self, client: _Connection, call: Call) -> None:
        self._client, self._call, self._open = client, call, True

    def cancel(self) -> None:
        """End the request and the iteration, from any thread. Dropping the stream does the same."""
        if self._open:
            self._open = False
            self._client._dispatcher.cancel(self._call)

    __del__ = cancel

    def _unwrap(self, event: Event, end: type[Exception]) -> Piece:
        self._open = self._open and isinstance(event, Piece) and event.finish_reason is None
        if isinstance(event, TokenbusError):
            raise event
        if event is None:
            raise end
        return event


class Stream(_Pieces):
    def __init__(self, client: _Connection, request: dict[str, Any], timeout: float | None) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._start(client, client._call(request, timeout, self._events.put))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        return self._unwrap(self._events.get() if self._open else None, StopIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_Pieces):
    def __init__(self, client: _Connection, request: dict[str, Any], timeout: float | None) -> None:
        self._events = events = asyncio.Queue[Event]()
        loop = asyncio.get_running_loop()

        def deliver(event: Event) -> None:
            with suppress(RuntimeError):  # the loop is closed, and nobody waits
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._start(client, client._call(request, timeout, deliver))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        return self._unwrap(await self._events.get() if self._open else None, StopAsyncIteration)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


class Client(_Connection):
    """Safe to share between threads. `fields` are the sampling fields of the HTTP routes, and `timeout` is the
    seconds that the whole reply may take."""

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **fields: Any) -> Piece:
        with self.stream(prompt, timeout=timeout, **fields) as pieces:
            return join(list(pieces))

    def chat(self, messages: Messages, *, timeout: float | None = None, **fields: Any) -> Piece:
        with self.stream_chat(messages, timeout=timeout, **fields) as pieces:
            return join(list(pieces))

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **fields: Any) -> Stream:
        return Stream(self, {"prompt": prompt, "sampling": fields}, timeout)

    def stream_chat(self, messages: Messages, *, timeout: float | None = None, **fields: Any) -> Stream:
        return Stream(self, {"messages": messages, "sampling": fields}, timeout)

    def close(self) -> None:
        """Open calls are cancelled, and raise."""
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """Client's twin for asyncio. Cancelling a task cancels its request."""

    async def generate(self, prompt: Prompt, *, timeout: float | None = None, **fields: Any) -> Piece:
        async with self.stream(prompt, timeout=timeout, **fields) as pieces:
            return join([piece async for piece in pieces])

    async def chat(self, messages: Messages, *, timeout: float | None = None, **fields: Any) -> Piece:
        async with self.stream_chat(messages, timeout=timeout, **fields) as pieces:
            return join([piece async for piece in pieces])

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **fields: Any) -> AsyncStream:
        return AsyncStream(self, {"prompt": prompt, "sampling": fields}, timeout)

    def stream_chat(self, messages: Messages, *, timeout: float | None = None, **fields: Any) -> AsyncStream:
        return AsyncStream(self, {"messages": messages, "sampling": fields}, timeout)

    async def close(self) -> None:
        """Open calls are cancelled, and raise."""
        await asyncio.to_thread(self._dispatcher.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
