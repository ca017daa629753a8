"""One HTTP request's passage through the table: answered whole or as a stream, and cancelled if its client leaves."""

import asyncio
import json
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import MAX_LOGPROBS, InferenceRequest
from tokenbus_gateway.core import Caller, Request, RequestTable
from tokenbus_gateway.http.errors import error_body
from tokenbus_gateway.output import OutputChunk, join

Json = dict[str, Any]
MAX_BACKLOG = 32768  # pieces that a streaming client has yet to read

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds the stream back
]
_to_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII: some clients end a line at U+2028 or U+0085


def event(data: Json, name: str | None = None) -> str:
    return f"event: {name}\ndata: {_to_json(data)}\n\n" if name else f"data: {_to_json(data)}\n\n"


class ResponseFormatter:
    """How one route words its reply. Each of its asks is a choice."""

    id = ""  # of the first request, from its opening on

    def whole(self, replies: list[OutputChunk]) -> Any:
        raise NotImplementedError

    def events(self, choice: int, piece: OutputChunk) -> Iterable[str]:
        raise NotImplementedError

    def closing(self, error: RequestError | None) -> Iterable[str]:
        if error:
            yield event(error_body(str(error), error.code))
        yield "data: [DONE]\n\n"


class Reply(Response):
    def __init__(
        self, table: RequestTable, asks: list[InferenceRequest], form: ResponseFormatter, stream: bool = False
    ) -> None:
        super().__init__()
        self._table, self._asks, self._form, self._stream = table, asks, form, stream
        self._requests: list[Request] = []
        self._pieces: list[tuple[int, OutputChunk]] = []
        self._scores = 0  # among those pieces
        self._unchecked = self._unfinished = len(asks)
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller, now = Caller(scope["tenant"], Headers(scope=scope).get("traceparent")), time.monotonic()
        if len(self._asks) > 1:
            self._table.admission.check_together(self._asks, self._table.model)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            for choice, ask in enumerate(self._asks):
                self._requests.append(self._table.open(ask, partial(self._listen, choice), now, caller))
            self._form.id = self._requests[0].id
            await self._changed.wait()  # a stream's status, too, waits until every ask has passed its checks
            if self._left:
                return
            if self._error and (self._unchecked or not self._stream):
                raise self._error
            await (self._send_stream(send) if self._stream else self._whole()(scope, receive, send))
        finally:
            watcher.cancel()
            self._cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._cancel()
        self._changed.set()

    def _cancel(self) -> None:
        for request in self._requests:
            self._table.cancel(request)

    def _listen(self, choice: int, news: OutputChunk | RequestError) -> None:
        if self._stream and len(self._pieces) >= MAX_BACKLOG:
            news = RequestError(f"the client has fallen {MAX_BACKLOG} tokens behind", "overloaded")
        elif isinstance(news, OutputChunk) and news.extra.logprobs:
            self._scores += sum(len(detail.token_ids) for detail in news.extra.logprobs)
            if self._scores > MAX_LOGPROBS:
                news = RequestError(
                    f"over {MAX_LOGPROBS} log-probabilities wait to be read; stream them, or ask for fewer"
                )
        if isinstance(news, RequestError):
            self._error = self._error or news
            asyncio.get_running_loop().call_soon(self._cancel)  # not now, while the table goes through its requests
        else:
            self._pieces.append((choice, news))
            self._unchecked -= news.opening
            self._unfinished -= news.usage is not None
        if self._error or not (self._unchecked if self._stream else self._unfinished):
            self._changed.set()

    def _whole(self) -> Response:
        replies: list[list[OutputChunk]] = [[] for _ in self._asks]
        for choice, piece in self._pieces:
            replies[choice].append(piece)
        return Response(_to_json(self._form.whole(list(map(join, replies)))), media_type="application/json")

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not self._left:
            pieces, self._pieces, self._scores = self._pieces, [], 0
            self._changed.clear()
            lines = [line for choice, piece in pieces for line in self._form.events(choice, piece)]
            if done := bool(self._error or not self._unfinished):
                lines += self._form.closing(self._error)
            if lines or done:
                await send({"type": "http.response.body", "body": "".join(lines).encode(), "more_body": not done})
            if done:
                return
            await self._changed.wait()
