"""A call with many inputs: a window of open requests, and their results in order."""

import asyncio
import copy
import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenbus.connection import BaseClient, Messages, Prompt, Request, requests_for
from tokenbus.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    RequestTimeoutError,
    TokenbusError,
    UnavailableError,
)
from tokenbus.piece import Piece, join_pieces
from tokenbus.router import Event
from tokenbus.window import Window

DEFAULT_MAX_CONCURRENCY = 512
FULL_SERVER_PAUSE_SECONDS = 0.2
MAX_PAUSE_SECONDS = 5  # A limit may be raised, or tokens be refunded, sooner than the server has said.

Result = Piece | TokenbusError


@dataclass(eq=False)
class _Row:
    position: int  # among the results
    input_index: int
    request: Request
    pieces: list[Piece] = field(default_factory=list)
    error: TokenbusError | None = None


class Batch:
    """Runs once, by `run` or `run_async`. Both return `n` results for each input, in order."""

    def __init__(
        self,
        client: BaseClient,
        inputs: Iterable[Prompt | Messages],
        fields: dict[str, Any],
        *,
        task: str = "generate",
        n: int = 1,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: bool = False,
    ) -> None:
        if isinstance(inputs, str):
            raise InvalidRequestError("give a list of inputs, not one string")
        if max_concurrency < 1:
            raise InvalidRequestError("max_concurrency must be at least 1")
        self._client = client
        self._return_exceptions = return_exceptions
        timeout = fields.get("timeout")
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._window = Window(max_concurrency)
        self._new_rows = (
            _Row(position=n * input_index + choice, input_index=input_index, request=request)
            for input_index, prompt in enumerate(inputs)
            for choice, request in enumerate(requests_for(prompt, fields, n=n, task=task))
        )
        self._refused_rows: deque[_Row] = deque()
        self._cancel_by_open_row: dict[_Row, Callable[[], None]] = {}
        self._results: dict[int, Result] = {}  # by position
        self._has_reached_server = False
        self._server_error: TokenbusError | None = None  # an error that every further request would meet too

    def run(self) -> list[Result]:
        ended: queue.SimpleQueue[_Row] = queue.SimpleQueue()
        with closing(self):
            while self._fill_window(ended.put):
                if pause := self._collect(ended.get()):
                    time.sleep(pause)
        return self._results_in_order()

    async def run_async(self) -> list[Result]:
        ended: asyncio.Queue[_Row] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def on_end(row: _Row) -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits for the row.
                loop.call_soon_threadsafe(ended.put_nowait, row)

        with closing(self):
            while self._fill_window(on_end):
                if pause := self._collect(await ended.get()):
                    await asyncio.sleep(pause)
        return self._results_in_order()

    def close(self) -> None:
        for cancel in self._cancel_by_open_row.values():
            cancel()

    def _fill_window(self, on_end: Callable[[_Row], None]) -> bool:
        """Send rows while there is room. Returns whether any is open."""
        while self._window.has_room:
            row = self._refused_rows.popleft() if self._refused_rows else next(self._new_rows, None)
            if row is None:
                break
            try:
                self._send(row, on_end)
            except TokenbusError as error:
                self._fail(row, error)
        return self._window.num_open > 0

    def _send(self, row: _Row, on_end: Callable[[_Row], None]) -> None:
        if self._server_error:
            raise copy.copy(self._server_error)
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            raise RequestTimeoutError("the timeout passed before the server had room for the request")
        request = {**row.request, "timeout": seconds_left}
        deliver = partial(_receive, row, on_end)
        dispatcher, call = self._client._submit(request, deliver, is_under_way=self._has_reached_server)
        self._cancel_by_open_row[row] = partial(dispatcher.cancel, call)
        self._window.on_sent()

    def _collect(self, row: _Row) -> float:
        """Take in a row whose request has ended. Returns the seconds to pause before the next is sent."""
        del self._cancel_by_open_row[row]
        if isinstance(row.error, UnavailableError | AuthenticationError):
            self._server_error = row.error
        else:
            self._has_reached_server = True
        if isinstance(row.error, OverloadedError):
            pause = min(row.error.retry_after or FULL_SERVER_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
            row.error = None
            row.pieces.clear()
            self._refused_rows.append(row)
            self._window.on_refused()
            return 0 if self._window.num_open else max(0, min(pause, self._deadline - time.monotonic()))
        self._window.on_ended()
        if row.error:
            self._fail(row, row.error)
        else:
            self._results[row.position] = join_pieces(row.pieces)
        return 0

    def _fail(self, row: _Row, cause: TokenbusError) -> None:
        error = type(cause)(f"input {row.input_index}: {cause}")
        error.index = row.input_index
        if not self._return_exceptions:
            raise error from None
        self._results[row.position] = error

    def _results_in_order(self) -> list[Result]:
        return [self._results[position] for position in range(len(self._results))]


def _receive(row: _Row, on_end: Callable[[_Row], None], event: Event) -> None:
    """Runs on the dispatcher's thread, and wakes the caller only for a request's last event."""
    if isinstance(event, Piece):
        row.pieces.append(event)
        if event.finish_reason is None:
            return
    else:
        row.error = event
    on_end(row)
