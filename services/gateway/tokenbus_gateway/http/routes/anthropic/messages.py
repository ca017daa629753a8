"""/v1/messages and /v1/messages/count_tokens: the content blocks of a reply, and the events that build them up."""

from collections.abc import Iterator

from fastapi import FastAPI
from pydantic_core import from_json, to_jsonable_python

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.output import ToolCallDelta
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import anthropic_error_body
from tokenbus_gateway.http.response import InferenceResponse, ResponseFormatter, sse_event
from tokenbus_gateway.http.routes.anthropic.body import CountTokensBody, MessagesBody
from tokenbus_gateway.output import OutputChunk, Usage, split_calls

# Some clients send a thinking block back only if it has a signature. Nothing checks it.
THINKING_SIGNATURE = "unsigned"


class MessagesFormatter(ResponseFormatter):
    """In a stream, the last content block is open until output of another type comes."""

    ping_event = sse_event({"type": "ping"}, "ping")

    def __init__(self, body: MessagesBody) -> None:
        self._max_tokens = body.max_tokens
        self._block_index = -1
        self._block_type: str | None = None

    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        (output,) = outputs
        assert output.usage
        content: list[Json] = []
        if output.extra.reasoning:
            content.append({"type": "thinking", "thinking": output.extra.reasoning, "signature": THINKING_SIGNATURE})
        if output.text or not (content or output.extra.calls):
            content.append({"type": "text", "text": output.text})
        content += [_tool_use_block(call, _parse_input(call.arguments)) for call in output.extra.calls]
        return {**self._message(content, output.usage), **self._stop_fields(output)}

    def chunk_events(self, choice: int, chunk: OutputChunk) -> Iterator[str]:
        if chunk.opening:
            # The prefix cache is looked up later, so only `message_delta` tells the cached tokens from the rest.
            usage = Usage(prompt_tokens=chunk.num_prompt_tokens, completion_tokens=0, cached_tokens=0)
            yield _event("message_start", message=self._message([], usage))
        if chunk.extra.reasoning:
            yield from self._add_thinking(chunk.extra.reasoning)

        # The rest of an open call goes ahead of any text, because text closes the call's block.
        continuations, new_calls = split_calls(chunk.extra.calls)
        for delta in continuations:
            yield from self._add_call(delta)
        ends_with_no_block = chunk.usage is not None and self._block_type is None and not new_calls
        if chunk.text or ends_with_no_block:
            yield from self._add_text(chunk.text)
        for delta in new_calls:
            yield from self._add_call(delta)

        if chunk.usage:
            yield from self._close_block()
            yield _event("message_delta", delta=self._stop_fields(chunk), usage=_usage_entry(chunk.usage))

    def final_events(self, error: RequestError | None) -> Iterator[str]:
        yield sse_event(anthropic_error_body(error), "error") if error else _event("message_stop")

    def _add_thinking(self, thinking: str) -> Iterator[str]:
        if self._block_type != "thinking":
            yield from self._open_block({"type": "thinking", "thinking": "", "signature": ""})
        yield self._delta_event("thinking_delta", thinking=thinking)

    def _add_text(self, text: str) -> Iterator[str]:
        if self._block_type != "text":
            yield from self._open_block({"type": "text", "text": ""})
        yield self._delta_event("text_delta", text=text)

    def _add_call(self, delta: ToolCallDelta) -> Iterator[str]:
        if delta.name:
            yield from self._open_block(_tool_use_block(delta, tool_input={}))
        if delta.arguments:
            yield self._delta_event("input_json_delta", partial_json=delta.arguments)

    def _open_block(self, block: Json) -> Iterator[str]:
        yield from self._close_block()
        self._block_index += 1
        self._block_type = block["type"]
        yield _event("content_block_start", index=self._block_index, content_block=block)

    def _close_block(self) -> Iterator[str]:
        if self._block_type == "thinking":
            yield self._delta_event("signature_delta", signature=THINKING_SIGNATURE)
        if self._block_type:
            yield _event("content_block_stop", index=self._block_index)

    def _delta_event(self, delta_type: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._block_index, delta={"type": delta_type, **fields})

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage_entry(usage),
        }

    def _stop_fields(self, last_chunk: OutputChunk) -> Json:
        stop_reason = self._stop_reason(last_chunk)
        stop_sequence = last_chunk.stop_string if stop_reason == "stop_sequence" else None
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _stop_reason(self, last_chunk: OutputChunk) -> str:
        assert last_chunk.usage
        if last_chunk.finish_reason == "tool_calls":
            return "tool_use"
        if last_chunk.finish_reason == "stop":
            return "stop_sequence" if last_chunk.stop_string else "end_turn"
        is_at_max_tokens = last_chunk.usage.completion_tokens == self._max_tokens
        return "max_tokens" if is_at_max_tokens else "model_context_window_exceeded"


class CountTokensFormatter(ResponseFormatter):
    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        return {"input_tokens": len(outputs[0].token_ids)}


def _event(name: str, **fields: object) -> str:
    return sse_event({"type": name, **fields}, name)


def _tool_use_block(call: ToolCallDelta, tool_input: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": tool_input}


def _parse_input(arguments: str) -> Json:
    """A call that was cut off keeps its complete members, as it does when Anthropic's SDK reads a stream."""
    try:
        tool_input = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    if not isinstance(tool_input, dict):
        return {}
    # A number such as 1e999 is parsed as infinity, which JSON cannot hold.
    finite_input: Json = to_jsonable_python(tool_input, inf_nan_mode="null")
    return finite_input


def _usage_entry(usage: Usage) -> Json:
    """In this API the three counts of input tokens add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/messages")
    async def messages(body: MessagesBody) -> InferenceResponse:
        return InferenceResponse(table, [body.to_request()], MessagesFormatter(body), stream=body.stream)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensBody) -> InferenceResponse:
        request = InferenceRequest(task="tokenize", model=body.model, chat=body.to_chat())
        return InferenceResponse(table, [request], CountTokensFormatter())
