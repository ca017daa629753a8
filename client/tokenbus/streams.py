"""A reply that is read piece by piece, by a thread or by a task."""

import asyncio
import queue
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

from tokenbus.connection import Connection, Request
from tokenbus.dispatcher import Call, Event
from tokenbus.errors import TokenbusError
from tokenbus.piece import Piece


class _Pieces:
    _open = False

    def _start(self, client: Connection, call: Call) -> None:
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
    def __init__(self, client: Connection, request: Request) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._start(client, client._call(request, self._events.put))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        return self._unwrap(self._events.get() if self._open else None, StopIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class _Inbox:
    """Takes the events of all of a loop's streams over from other threads, and wakes it once for many."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._rung = loop, False
        self._waiting: deque[tuple[asyncio.Queue[Event], Event]] = deque()

    def post(self, events: asyncio.Queue[Event], event: Event) -> None:
        if self._loop.is_closed():  # nobody waits
            return
        self._waiting.append((events, event))
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # it has closed meanwhile
                self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self._rung = False  # first, so that no event is left behind
        for _ in range(len(self._waiting)):
            events, event = self._waiting.popleft()
            events.put_nowait(event)


_inboxes: WeakValueDictionary[asyncio.AbstractEventLoop, _Inbox] = WeakValueDictionary()


class AsyncStream(_Pieces):
    def __init__(self, client: Connection, request: Request) -> None:
        self._events, loop = asyncio.Queue[Event](), asyncio.get_running_loop()
        inbox = _inboxes.setdefault(loop, _Inbox(loop))
        self._start(client, client._call(request, partial(inbox.post, self._events)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        return self._unwrap(await self._events.get() if self._open else None, StopAsyncIteration)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
