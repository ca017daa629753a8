"""The response to an inference request: sent whole or as a stream, and cancelled if the client disconnects."""

import asyncio
import json
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import MAX_LOGPROBS, InferenceRequest
from tokenbus_gateway.admission import MeasuredChoice
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import openai_error_body
from tokenbus_gateway.http.request_ids import caller_of
from tokenbus_gateway.output import OutputChunk, join
from tokenbus_gateway.request import Caller, Request
from tokenbus_gateway.size_limit import SizeLimit

MAX_UNSENT_CHUNKS = 32768  # how far a streaming client may fall behind
PING_SECONDS = 15.0  # of silence, as during a long prefill, after which a client or a proxy might give up

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise buffer the stream
]
# The output is ASCII, because some clients end a line at U+2028 or U+0085.
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def sse_event(data: Json, name: str | None = None) -> str:
    """One server-sent event."""
    if name:
        return f"event: {name}\ndata: {_to_json(data)}\n\n"
    return f"data: {_to_json(data)}\n\n"


class ResponseFormatter:
    """Turns output into the JSON of one API. A choice is the index of an inference request in its HTTP request."""

    request: Request  # of the first choice; set before any method is called
    choice_name: str | None = None  # With this, the error of one choice among several gives its index.
    ping_event: str | None = None  # what a silent stream sends, in an API that has such an event

    @property
    def request_id(self) -> str:
        return self.request.id

    @property
    def model(self) -> ModelInfo:
        """The model that has accepted the request, which may since have been removed."""
        assert self.request.model
        return self.request.model

    @property
    def model_name(self) -> str:
        """The adapter's name, or else the model's."""
        return self.request.inputs.model or self.model.name

    def join_chunks(self, chunks: list[OutputChunk]) -> OutputChunk:
        """The complete output of one choice, for `whole_body`."""
        return join(chunks)

    def whole_body(self, outputs: list[OutputChunk]) -> Any:
        """The body of a response that is not streamed, from the complete output of each choice."""
        raise NotImplementedError

    def serialize(self, body: Any) -> str | bytes:
        """The JSON of a `whole_body`."""
        return _to_json(body)

    def chunk_events(self, choice: int, chunk: OutputChunk) -> Iterable[str]:
        """The server-sent events for one chunk of a stream."""
        raise NotImplementedError

    def final_events(self, error: RequestError | None) -> Iterable[str]:
        """The server-sent events that end a stream."""
        if error:
            yield sse_event(openai_error_body(error))
        yield "data: [DONE]\n\n"


class InferenceResponse(Response):
    """Opens one request in the table for each choice, and sends their output. An error in one choice ends them all."""

    def __init__(
        self,
        table: RequestTable,
        requests: list[InferenceRequest],
        formatter: ResponseFormatter,
        *,
        stream: bool = False,
    ) -> None:
        super().__init__()
        self.raw_headers = []  # what is added here goes out with the stream or the whole body
        self._table = table
        self._requests = requests
        self._formatter = formatter
        self._stream = stream
        self._open_requests: list[Request] = []
        self._unsent: list[tuple[int, OutputChunk]] = []  # each chunk with its choice
        self._num_unsent_logprobs = 0
        self._num_unaccepted = len(requests)
        self._num_unfinished = len(requests)
        self._error: RequestError | None = None
        self._disconnected = False
        self._wakeup = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = caller_of(scope)
        measured_choices = self._check_together(caller)
        disconnect_watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            self._open(caller, measured_choices)
            # Even a stream waits until every choice is accepted, so that a refusal can have its own HTTP status.
            await self._wakeup.wait()
            if self._disconnected:
                return
            can_start_stream = self._stream and not self._num_unaccepted
            if can_start_stream:
                await self._send_stream(send)
            elif self._error:
                raise self._error
            else:
                await self._whole_response()(scope, receive, send)
        finally:
            if self._error:
                scope["log_entry"].set_error(self._error)
            disconnect_watcher.cancel()
            self._cancel()

    def _check_together(self, caller: Caller) -> Sequence[MeasuredChoice | None]:
        if len(self._requests) == 1:
            return [None]
        size_limit = SizeLimit.of(self._table.catalog, may_be_chat=False)
        try:
            return self._table.admission.check_together(self._requests, size_limit, caller.tenant)
        except RequestError as error:
            self._table.record_refusal(error, caller)
            raise

    def _open(self, caller: Caller, measured_choices: Sequence[MeasuredChoice | None]) -> None:
        now = time.monotonic()
        for choice, request in enumerate(self._requests):
            listener = partial(self._on_output, choice)
            try:
                self._open_requests.append(self._table.open(request, listener, now, caller, measured_choices[choice]))
            except RequestError as error:
                raise self._with_index(error, choice) from None
        self._formatter.request = self._open_requests[0]

    def _cancel(self) -> None:
        for request in self._open_requests:
            self._table.cancel(request)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._disconnected = True
        self._cancel()
        self._wakeup.set()

    def _on_output(self, choice: int, output: OutputChunk | RequestError) -> None:
        if self._stream and len(self._unsent) >= MAX_UNSENT_CHUNKS:
            self._fail(RequestError(f"the client has fallen {MAX_UNSENT_CHUNKS} tokens behind", "overloaded"))
            return
        if isinstance(output, RequestError):
            self._fail(self._with_index(output, choice))
            return
        if output.extra.logprobs:
            self._num_unsent_logprobs += sum(len(position.token_ids) for position in output.extra.logprobs)
            if self._num_unsent_logprobs > MAX_LOGPROBS:
                cause = f"over {MAX_LOGPROBS} log-probabilities wait to be read; stream them, or ask for fewer"
                self._fail(RequestError(cause))
                return

        self._unsent.append((choice, output))
        if output.opening:
            self._num_unaccepted -= 1
        if output.usage is not None:
            self._num_unfinished -= 1
        num_awaited = self._num_unaccepted if self._stream else self._num_unfinished
        if not num_awaited:
            self._wakeup.set()

    def _with_index(self, error: RequestError, choice: int) -> RequestError:
        """The index comes last, since clients recognise an error by how it begins."""
        choice_name = self._formatter.choice_name
        if not choice_name or len(self._requests) == 1 or error.code != "invalid_request":
            return error
        return RequestError(f"{error} ({choice_name} {choice})", error.code)

    def _fail(self, error: RequestError) -> None:
        if self._error is None:
            self._error = error
        # The cancel is deferred, because the table calls its listeners while it iterates over its requests.
        asyncio.get_running_loop().call_soon(self._cancel)
        self._wakeup.set()

    def _whole_response(self) -> Response:
        chunks_by_choice: list[list[OutputChunk]] = [[] for _ in self._requests]
        for choice, chunk in self._unsent:
            chunks_by_choice[choice].append(chunk)
        outputs = [self._formatter.join_chunks(chunks) for chunks in chunks_by_choice]
        body = self._formatter.serialize(self._formatter.whole_body(outputs))
        return Response(body, headers=self.headers, media_type="application/json")

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + self.raw_headers})
        while not self._disconnected:
            self._wakeup.clear()
            events: list[str] = []
            for choice, chunk in self._unsent:
                events += self._formatter.chunk_events(choice, chunk)
            self._unsent.clear()
            self._num_unsent_logprobs = 0

            is_last = self._error is not None or not self._num_unfinished
            if is_last:
                events += self._formatter.final_events(self._error)
            if events or is_last:
                await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": not is_last})
            if is_last:
                return
            await self._wait_for_output(send)

    async def _wait_for_output(self, send: Send) -> None:
        ping_event = self._formatter.ping_event
        while ping_event and not self._wakeup.is_set():
            try:
                async with asyncio.timeout(PING_SECONDS):
                    await self._wakeup.wait()
            except TimeoutError:
                await send({"type": "http.response.body", "body": ping_event.encode(), "more_body": True})
        await self._wakeup.wait()
