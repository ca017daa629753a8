"""/v1/responses, with no stored state: the reply's items, and the events that build them up."""

import itertools
import time
from collections.abc import Iterator

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.output import ToolCallDelta
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json, Reply, ResponseFormatter, event
from tokenbus_gateway.http.routes.openai.chat import logprob_entry
from tokenbus_gateway.http.routes.openai.models import check_model, served_name
from tokenbus_gateway.http.routes.openai.response_body import ResponseBody
from tokenbus_gateway.output import OutputChunk

PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
ECHOED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "temperature", "top_p"}


class ResponsesFormat(ResponseFormatter):
    """The last of the items is open, until another kind of text comes. A whole reply is built the same way."""

    def __init__(self, body: ResponseBody, table: RequestTable) -> None:
        self._body, self._table, self._created = body, table, int(time.time())
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._logprobs: list[Json] = []  # of tokens whose text is yet to come
        self._last = OutputChunk()

    def whole(self, replies: list[OutputChunk]) -> Json:
        for _ in self.events(0, replies[0]):
            pass
        return self._response()

    def events(self, choice: int, piece: OutputChunk) -> Iterator[str]:
        self._last = piece
        if piece.opening:
            yield from (self._event(name, response=self._response()) for name in ("created", "in_progress"))
        if piece.extra.reasoning:
            yield from self._add_text("reasoning", piece.extra.reasoning, [])
        continuing = list(itertools.takewhile(lambda part: not part.name, piece.extra.calls))
        for part in continuing:  # ahead of any text, which closes the call's item
            yield from self._add_call(part)
        self._logprobs += [] if piece.extra.reasoning or piece.extra.calls else map(logprob_entry, piece.extra.logprobs)
        if piece.text or (piece.usage and not self._items and not piece.extra.calls):
            logprobs, self._logprobs = self._logprobs, []
            yield from self._add_text("message", piece.text, logprobs)
        for part in piece.extra.calls[len(continuing) :]:
            yield from self._add_call(part)
        if piece.usage:
            yield from self._close("incomplete" if piece.finish_reason == "length" else "completed")

    def closing(self, error: RequestError | None) -> Iterator[str]:
        response = self._response()
        if error:
            response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._event(response["status"], response=response)

    def _add_text(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[str]:
        if not self._items or self._items[-1]["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open({"type": kind, "content": [], **fields})
            fields = {"annotations": [], "logprobs": []} if kind == "message" else {}
            self._items[-1]["content"].append({"type": PART_TYPES[kind], "text": "", **fields})
            yield self._item_event("content_part.added", content_index=0, part=self._items[-1]["content"][0])
        part = self._items[-1]["content"][0]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_call(self, part: ToolCallDelta) -> Iterator[str]:
        if part.name:
            yield from self._open({"type": "function_call", "call_id": part.id, "name": part.name, "arguments": ""})
        if part.arguments:
            self._items[-1]["arguments"] += part.arguments
            yield self._item_event("function_call_arguments.delta", delta=part.arguments)

    def _open(self, item: Json) -> Iterator[str]:
        yield from self._close("completed")
        self._items.append({"id": f"item_{self.id}_{len(self._items)}", "status": "in_progress", **item})
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str) -> Iterator[str]:
        for item in self._items[-1:]:
            item["status"] = status
            for part in item.get("content", []):
                fields = {"text": part["text"], "logprobs": part.get("logprobs", [])}
                yield self._item_event(f"{part['type']}.done", content_index=0, **fields)
                yield self._item_event("content_part.done", content_index=0, part=part)
            if "arguments" in item:
                yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, kind: str, **fields: object) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, f"response.{kind}")

    def _response(self) -> Json:
        usage, cut_off = self._last.usage, self._last.finish_reason == "length"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": served_name(self._table, self._body.model),
            "status": "incomplete" if cut_off else "completed" if usage else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "error": None,
            "store": False,
            "output": self._items,
            **self._body.model_dump(include=ECHOED),
            "usage": usage
            and {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/responses")
    async def responses(body: ResponseBody) -> Reply:
        check_model(table, body.model)
        return Reply(table, [body.ask()], ResponsesFormat(body, table), body.stream)
