"""A reply that is read piece by piece, by a thread or by an asyncio task."""

import asyncio
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

from tokenbus.connection import BaseClient, Request
from tokenbus.errors import TokenbusError
from tokenbus.piece import Piece
from tokenbus.router import Event


class _BaseStream:
    _is_open = False  # `__del__` also runs on a stream whose request was refused.

    def _start(self, client: BaseClient, request: Request, deliver: Callable[[Event], None]) -> None:
        self._client = client  # A client that is garbage-collected closes, so the stream keeps it alive.
        self._dispatcher, self._call = client._submit(request, deliver)
        self._is_open = True

    def cancel(self) -> None:
        """End the request and the iteration, from any thread. Dropping the stream does the same."""
        if self._is_open:
            self._is_open = False
            self._dispatcher.cancel(self._call)

    __del__ = cancel

    def _check_process(self) -> None:
        if self._dispatcher.is_inherited:
            raise TokenbusError("the stream was opened before a fork, and only the parent process can read it")

    def _unwrap(self, event: Event, stop_iteration: type[Exception]) -> Piece:
        if isinstance(event, Piece):
            if event.finish_reason is not None:
                self._is_open = False
            return event
        self._is_open = False
        if isinstance(event, TokenbusError):
            raise event
        raise stop_iteration


class Stream(_BaseStream):
    """An iterator over the pieces of a reply. Leaving its `with` block cancels the request."""

    def __init__(self, client: BaseClient, request: Request) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._start(client, request, self._events.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if not self._is_open:
            raise StopIteration
        self._check_process()
        return self._unwrap(self._events.get(), StopIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class _LoopInbox:
    """Passes events from dispatcher threads to the streams of one event loop, waking the loop once for many events."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pending: deque[tuple[asyncio.Queue[Event], Event]] = deque()
        self._is_flush_scheduled = False

    def put(self, stream_events: asyncio.Queue[Event], event: Event) -> None:
        if self._loop.is_closed():  # Nobody waits for the event.
            return
        self._pending.append((stream_events, event))
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            with suppress(RuntimeError):  # The loop has closed since the check above.
                self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        # The flag is cleared first, so that an event that arrives during the flush schedules another flush.
        self._is_flush_scheduled = False
        for _ in range(len(self._pending)):
            stream_events, event = self._pending.popleft()
            stream_events.put_nowait(event)


_inboxes: WeakValueDictionary[asyncio.AbstractEventLoop, _LoopInbox] = WeakValueDictionary()


class AsyncStream(_BaseStream):
    """`Stream` for `async for` and `async with`."""

    def __init__(self, client: BaseClient, request: Request) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        inbox = _inboxes.setdefault(loop, _LoopInbox(loop))
        self._start(client, request, partial(inbox.put, self._events))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if not self._is_open:
            raise StopAsyncIteration
        self._check_process()
        return self._unwrap(await self._events.get(), StopAsyncIteration)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
