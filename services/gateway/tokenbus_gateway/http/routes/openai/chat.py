"""/v1/chat/completions"""

from typing import Annotated, Literal

from fastapi import FastAPI
from pydantic import Field

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.output import PositionLogprobs, TokenLogprob, ToolCallDelta
from tokenbus_common.protocol.request import MAX_TOP_LOGPROBS, Chat, InferenceRequest
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json, Reply
from tokenbus_gateway.http.routes.openai.choices import Body, ChoicesFormat
from tokenbus_gateway.http.routes.openai.models import check_model
from tokenbus_gateway.output import OutputChunk, merge_calls


class ChatBody(Body, Chat):
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    logprobs: bool = False  # a number in the older route
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    echo: Literal[False] = False


class ChatFormat(ChoicesFormat):
    prefix = "chatcmpl"
    objects = "chat.completion", "chat.completion.chunk"

    def content(self, choice: int, piece: OutputChunk, streamed: bool) -> Json:
        extra, message = piece.extra, dict[str, object]({} if streamed and not piece.opening else {"role": "assistant"})
        if piece.text or not (extra.calls or extra.reasoning):
            message["content"] = piece.text
        elif not streamed:
            message["content"] = None
        if extra.reasoning:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"] = extra.reasoning
        if extra.calls:  # clients add a chunk's entries up by index only across chunks
            message["tool_calls"] = [_call(part, streamed) for part in merge_calls(extra.calls)]
        logprobs = {"content": list(map(logprob_entry, extra.logprobs))} if extra.logprobs else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


def _call(part: ToolCallDelta, streamed: bool) -> Json:
    call: Json = {"function": {"arguments": part.arguments}}
    if part.name:
        call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
    return {"index": part.index, **call} if streamed else call


def logprob_entry(detail: PositionLogprobs) -> Json:
    def plain(each: TokenLogprob) -> Json:
        return {"token": each.bytes.decode(errors="replace"), "logprob": each.logprob, "bytes": list(each.bytes)}

    return {**plain(detail.chosen), "top_logprobs": list(map(plain, detail.top))}


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Reply:
        check_model(table, body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        chat = Chat.model_construct(**{name: getattr(body, name) for name in Chat.model_fields})
        samplings = body.samplings(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        asks = [
            InferenceRequest.model_construct(model=body.model, chat=chat, sampling=sampling) for sampling in samplings
        ]
        return Reply(table, asks, ChatFormat(body, table), body.stream)
