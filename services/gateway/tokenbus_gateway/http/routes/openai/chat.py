"""/v1/chat/completions"""

from typing import Annotated, Literal

from fastapi import FastAPI
from pydantic import Field

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.output import PositionLogprobs, TokenLogprob, ToolCallDelta
from tokenbus_common.protocol.request import MAX_TOP_LOGPROBS, Chat, Conversation, InferenceRequest, PositiveInt32
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import InferenceResponse
from tokenbus_gateway.http.routes.openai import unserved
from tokenbus_gateway.http.routes.openai.choices import ChoicesFormatter
from tokenbus_gateway.http.routes.openai.fields import ChoicesBody, Reasoning
from tokenbus_gateway.output import OutputChunk, merge_calls


class ChatBody(ChoicesBody, Conversation):
    unserved_fields = unserved.CHAT

    max_completion_tokens: PositiveInt32 | None = None
    logprobs: bool = False  # /v1/completions has a number here
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    echo: Literal[False] = False
    reasoning: Reasoning = Reasoning()

    def to_requests(self) -> list[InferenceRequest]:
        """One request for each choice. The fields are validated already, so the requests are built unchecked."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: it needs logprobs to be true")
        chat = Chat.of(
            self,
            reasoning_effort=self.reasoning_effort or self.reasoning.to_effort(),
            response_format=self.response_format.to_structured_outputs(),
        )
        samplings = self.sampling_per_choice(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [
            InferenceRequest.model_construct(model=self.model, chat=chat, sampling=sampling) for sampling in samplings
        ]


class ChatFormatter(ChoicesFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice_fields(self, choice: int, chunk: OutputChunk, *, streamed: bool) -> Json:
        extra = chunk.extra
        message: Json = {}
        if not streamed or chunk.opening:
            message["role"] = "assistant"
        if chunk.text or not (extra.calls or extra.reasoning):
            message["content"] = chunk.text
        elif not streamed:
            message["content"] = None
        if extra.reasoning:  # some clients read one name, and some the other
            message["reasoning_content"] = extra.reasoning
            message["reasoning"] = extra.reasoning
        if extra.calls:  # clients merge the deltas of one call across chunks, but not within a chunk
            message["tool_calls"] = [_tool_call_entry(call, streamed=streamed) for call in merge_calls(extra.calls)]
        logprobs = None
        if extra.logprobs:
            logprobs = {"content": [logprob_entry(position) for position in extra.logprobs]}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


def _tool_call_entry(call: ToolCallDelta, *, streamed: bool) -> Json:
    entry: Json
    if call.name:
        entry = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    else:
        entry = {"function": {"arguments": call.arguments}}
    return {"index": call.index, **entry} if streamed else entry


def logprob_entry(position: PositionLogprobs) -> Json:
    """The logprobs of one position, as chat completions and responses report them."""
    return {**_token_entry(position.chosen), "top_logprobs": [_token_entry(token) for token in position.top]}


def _token_entry(token: TokenLogprob) -> Json:
    return {"token": token.bytes.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.bytes)}


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> InferenceResponse:
        return InferenceResponse(table, body.to_requests(), ChatFormatter(body), stream=body.stream)
