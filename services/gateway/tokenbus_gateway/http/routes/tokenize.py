"""/tokenize and /detokenize, as vLLM has them."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from tokenbus_common.protocol.request import Chat, InferenceRequest, JsonObject, Schema, TokenIds
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json, Reply, ResponseFormatter
from tokenbus_gateway.http.routes.openai.models import check_model, served_model
from tokenbus_gateway.output import OutputChunk


class TokenizeBody(Schema):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Any] | None = None  # these three are checked as a chat
    tools: list[Any] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool = True


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: TokenIds


class Worded(ResponseFormatter):
    def __init__(self, word: Callable[[OutputChunk], Json]) -> None:
        self._word = word

    def whole(self, replies: list[OutputChunk]) -> Json:
        return self._word(replies[0])


def add_routes(app: FastAPI, table: RequestTable) -> None:
    def counted(reply: OutputChunk) -> Json:
        context = served_model(table).max_total_tokens
        return {"tokens": reply.token_ids, "count": len(reply.token_ids), "max_model_len": context}

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Reply:
        check_model(table, body.model)
        options = {"add_generation_prompt": body.add_generation_prompt, **(body.chat_template_kwargs or {})}
        fields = {"messages": body.messages, "tools": body.tools, "chat_template_kwargs": options}
        chat = None if body.messages is None else Chat.model_validate(fields)
        ask = InferenceRequest(
            task="tokenize", prompt=body.prompt, chat=chat, add_special_tokens=body.add_special_tokens
        )
        return Reply(table, [ask], Worded(counted))

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Reply:
        check_model(table, body.model)
        return Reply(
            table,
            [InferenceRequest(task="detokenize", prompt=body.tokens)],
            Worded(lambda reply: {"prompt": reply.text}),
        )
