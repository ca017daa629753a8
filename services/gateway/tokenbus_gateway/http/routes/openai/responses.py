"""/v1/responses, with no stored state: the output items, and the events that build them up."""

import itertools
import time
from collections.abc import Iterator
from functools import cached_property

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.output import PositionLogprobs, ToolCallDelta
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import InferenceResponse, ResponseFormatter, sse_event
from tokenbus_gateway.http.routes.openai.chat import logprob_entry
from tokenbus_gateway.http.routes.openai.custom_input import CustomInputDecoder
from tokenbus_gateway.http.routes.openai.responses_body import ResponsesBody
from tokenbus_gateway.http.routes.openai.responses_tools import Hosted, ToolIdentity
from tokenbus_gateway.output import OutputChunk, Usage, join, split_calls

# The fields of the request that the response repeats.
ECHOED_FIELDS = {
    "instructions",
    "tool_choice",
    "parallel_tool_calls",
    "max_output_tokens",
    "temperature",
    "top_p",
}


class MessageLogprobs:
    """Picks out the logprobs of the tokens of messages, from a reply that may also have reasoning and calls."""

    def __init__(self) -> None:
        self._pending: list[PositionLogprobs] = []  # of tokens whose text may be yet to come
        self._follows_other_item = False

    def take(self, chunk: OutputChunk) -> list[PositionLogprobs]:
        """Returns the logprobs that go with the text of one token's chunk."""
        self._pending += chunk.extra.logprobs
        has_other_item = bool(chunk.extra.reasoning or chunk.extra.calls)
        if not chunk.text:
            if has_other_item:
                self._pending = []
                self._follows_other_item = True
            return []
        positions = self._pending
        if self._follows_other_item:  # the first tokens may be a marker that closed that item, such as </think>
            positions = _last_positions(positions, num_bytes=len(chunk.text.encode()))
        self._pending = []
        self._follows_other_item = has_other_item
        return positions


def _last_positions(positions: list[PositionLogprobs], num_bytes: int) -> list[PositionLogprobs]:
    """The fewest positions from the end whose tokens have that many bytes."""
    start = len(positions)
    while start > 0 and num_bytes > 0:
        start -= 1
        num_bytes -= len(positions[start].chosen.bytes)
    return positions[start:]


class ResponsesFormatter(ResponseFormatter):
    """Builds a list of items: reasoning, messages, and calls of functions and custom tools.

    The last item is open until output of another type comes. A whole response is built like a stream of one chunk.
    """

    def __init__(self, body: ResponsesBody) -> None:
        self._body = body
        self._tool_identities = body.tool_set.identities
        self._custom_input = CustomInputDecoder()  # of the open item
        self._created = int(time.time())
        self._items: list[Json] = []
        self._sequence_numbers = itertools.count()
        self._message_logprobs = MessageLogprobs()
        self._status = "in_progress"
        self._usage: Usage | None = None

    @cached_property
    def _echoed_fields(self) -> Json:
        fields = self._body.with_defaults(self.model.sampling_defaults).model_dump(include=ECHOED_FIELDS)
        return {**fields, "tools": [tool.model_dump() for tool in self._body.tools if not isinstance(tool, Hosted)]}

    def join_chunks(self, chunks: list[OutputChunk]) -> OutputChunk:
        output = join(chunks)
        if output.extra.logprobs and (output.extra.reasoning or output.extra.calls):
            logprobs = [position for chunk in chunks for position in self._message_logprobs.take(chunk)]
            output.extra = output.extra.model_copy(update={"logprobs": logprobs})
        return output

    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        (output,) = outputs
        for _ in self._add_chunk(output, output.extra.logprobs):
            pass
        return self._response()

    def chunk_events(self, choice: int, chunk: OutputChunk) -> Iterator[str]:
        return self._add_chunk(chunk, self._message_logprobs.take(chunk))

    def _add_chunk(self, chunk: OutputChunk, message_logprobs: list[PositionLogprobs]) -> Iterator[str]:
        if chunk.opening:
            yield self._event("created", response=self._response())
            yield self._event("in_progress", response=self._response())
        if chunk.extra.reasoning:
            yield from self._add_text("reasoning", chunk.extra.reasoning, logprobs=[])

        # The rest of an open call goes ahead of any text, because text closes the call's item.
        continuations, new_calls = split_calls(chunk.extra.calls)
        for delta in continuations:
            yield from self._add_call(delta)
        ends_with_no_item = chunk.usage is not None and not self._items and not new_calls
        if chunk.text or ends_with_no_item:
            yield from self._add_text("message", chunk.text, list(map(logprob_entry, message_logprobs)))
        for delta in new_calls:
            yield from self._add_call(delta)

        if chunk.usage:
            self._usage = chunk.usage
            self._status = "incomplete" if chunk.finish_reason == "length" else "completed"
            yield from self._close_item(self._status)

    def final_events(self, error: RequestError | None) -> Iterator[str]:
        response = self._response()
        if error:
            response["status"] = "failed"
            response["error"] = {"code": "server_error", "message": str(error)}
        yield self._event(response["status"], response=response)

    def _add_text(self, item_type: str, text: str, logprobs: list[Json]) -> Iterator[str]:
        if not self._items or self._items[-1]["type"] != item_type:
            yield from self._open_text_item(item_type)
        (part,) = self._items[-1]["content"]
        part["text"] += text
        if logprobs:
            part["logprobs"] += logprobs
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_call(self, delta: ToolCallDelta) -> Iterator[str]:
        if delta.name:
            yield from self._open_call_item(delta.name, delta.id)
        if self._items[-1]["type"] == "custom_tool_call":
            yield from self._add_custom_input(self._custom_input.feed(delta.arguments))
        elif delta.arguments:
            self._items[-1]["arguments"] += delta.arguments
            yield self._item_event("function_call_arguments.delta", delta=delta.arguments)

    def _add_custom_input(self, text: str) -> Iterator[str]:
        if text:
            self._items[-1]["input"] += text
            yield self._item_event("custom_tool_call_input.delta", delta=text)

    def _open_call_item(self, function_name: str, call_id: str | None) -> Iterator[str]:
        # Where no grammar rules the reply, the model may call a tool that does not exist.
        tool = self._tool_identities.get(function_name) or ToolIdentity(None, function_name, is_custom=False)
        fields = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.is_custom:
            yield from self._open_item({"type": "custom_tool_call", **fields, "input": ""})
            self._custom_input = CustomInputDecoder()
        else:
            yield from self._open_item({"type": "function_call", **fields, "arguments": ""})

    def _open_text_item(self, item_type: str) -> Iterator[str]:
        part: Json
        if item_type == "message":
            yield from self._open_item({"type": "message", "content": [], "role": "assistant"})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            yield from self._open_item({"type": "reasoning", "content": [], "summary": []})
            part = {"type": "reasoning_text", "text": ""}
        self._items[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _open_item(self, fields: Json) -> Iterator[str]:
        yield from self._close_item("completed")
        index = len(self._items)
        item = {"id": f"item_{self.request_id}_{index}", "status": "in_progress", **fields}
        self._items.append(item)
        yield self._event("output_item.added", output_index=index, item=item)

    def _close_item(self, status: str) -> Iterator[str]:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        elif item["type"] == "custom_tool_call":
            yield from self._add_custom_input(self._custom_input.finish())
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        else:
            (part,) = item["content"]
            logprobs = part.get("logprobs", [])
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, kind: str, **fields: object) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        name = f"response.{kind}"
        return sse_event({"type": name, "sequence_number": next(self._sequence_numbers), **fields}, name)

    def _response(self) -> Json:
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model_name,
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "error": None,
            "store": False,
            "output": self._items,
            **self._echoed_fields,
            "usage": _usage_entry(self._usage) if self._usage else None,
        }


def _usage_entry(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/responses")
    async def responses(body: ResponsesBody) -> InferenceResponse:
        return InferenceResponse(table, [body.to_request()], ResponsesFormatter(body), stream=body.stream)
