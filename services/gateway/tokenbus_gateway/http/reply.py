"""One HTTP request's passage through the table: answered whole or as a stream, and cancelled if its client leaves."""

import asyncio
import json
import time
from collections.abc import Iterable
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_common.request import Ask
from tokenbus_gateway.http.errors import error_body, error_response
from tokenbus_gateway.table import Piece, RequestTable

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds the stream back
]
_to_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII: some clients end a line at U+2028 or U+0085


class Format(Protocol):
    def whole(self, request_id: str, reply: Piece) -> dict[str, Any]: ...

    def chunks(self, request_id: str, piece: Piece) -> Iterable[dict[str, Any]]: ...


class Reply(Response):
    def __init__(self, table: RequestTable, ask: Ask, form: Format, stream: bool) -> None:
        super().__init__()
        self._table, self._ask, self._form, self._stream = table, ask, form, stream
        self._events: list[Piece | RequestError] = []  # a slow reader's backlog is one reply at most
        self._changed = asyncio.Event()
        self._left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._table.open(self._ask, self._listen, time.monotonic())

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._table.cancel(request)
            self._left = True
            self._changed.set()

        watcher = asyncio.create_task(watch())
        try:
            await self._changed.wait()  # a stream's status, too, waits until the request has passed its checks
            if self._left:
                return
            if self._stream and isinstance(self._events[0], Piece):
                await self._send_stream(request.id, send)
            else:
                await self._whole(request.id)(scope, receive, send)
        finally:
            watcher.cancel()
            self._table.cancel(request)

    def _listen(self, event: Piece | RequestError) -> None:
        self._events.append(event)
        if self._stream or _is_last(event):
            self._changed.set()

    def _whole(self, request_id: str) -> Response:
        last, pieces = self._events[-1], [event for event in self._events if isinstance(event, Piece)]
        if isinstance(last, RequestError):
            return error_response(last)
        text, tokens = "".join(piece.text for piece in pieces), [token for piece in pieces for token in piece.token_ids]
        return JSONResponse(self._form.whole(request_id, Piece(text, tokens, last.finish_reason, last.usage)))

    async def _send_stream(self, request_id: str, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not self._left:
            events, self._events = self._events, []
            self._changed.clear()
            lines = [f"data: {_to_json(chunk)}\n\n" for event in events for chunk in self._chunks(request_id, event)]
            done = _is_last(events[-1])
            if lines:
                body = "".join([*lines, "data: [DONE]\n\n"] if done else lines).encode()
                await send({"type": "http.response.body", "body": body, "more_body": not done})
            if done:
                return
            await self._changed.wait()

    def _chunks(self, request_id: str, event: Piece | RequestError) -> Iterable[dict[str, Any]]:
        return (
            self._form.chunks(request_id, event) if isinstance(event, Piece) else [error_body(str(event), event.code)]
        )


def _is_last(event: Piece | RequestError) -> bool:
    return isinstance(event, RequestError) or event.finish_reason is not None
