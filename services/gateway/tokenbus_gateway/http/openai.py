"""The routes of the OpenAI API: their bodies, and the form of their replies."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import FastAPI
from pydantic import Field, model_validator

from tokenbus_common.errors import RequestError
from tokenbus_common.request import Ask, Messages, Prompt, Sampling, Schema
from tokenbus_gateway.http.reply import Reply
from tokenbus_gateway.table import Piece, RequestTable, Usage

Json = dict[str, Any]


class StreamOptions(Schema):
    include_usage: bool = False


class Body(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # Clients send these by habit. They change nothing, or are taken only with the value that changes nothing.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: Literal[False] = False
    n: Literal[1] = 1

    def sampling(self) -> Sampling:
        return Sampling.model_construct(**{name: getattr(self, name) for name in Sampling.model_fields})


class CompletionBody(Body):
    prompt: Prompt
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _one_prompt(cls, fields: Any) -> Any:
        prompts = fields.get("prompt") if isinstance(fields, dict) else None
        if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
            return fields
        if len(prompts) > 1:
            raise ValueError("prompt: a list of several prompts is not supported; send a request for each")
        return {**fields, "prompt": prompts[0]}


class ChatBody(Body):
    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    logprobs: Literal[False] = False

    def sampling(self) -> Sampling:
        return super().sampling().model_copy(update={"max_tokens": self.max_completion_tokens or self.max_tokens})


class CompletionFormat:
    prefix: ClassVar[str] = "cmpl"
    objects: ClassVar[tuple[str, str]] = "text_completion", "text_completion"  # whole, and streamed

    def __init__(self, body: Body, table: RequestTable) -> None:
        self._body, self._table, self._created = body, table, int(time.time())

    def content(self, piece: Piece, streamed: bool) -> Json | None:
        return {"text": piece.text} if piece.token_ids else None

    def whole(self, request_id: str, reply: Piece) -> Json:
        assert reply.usage
        choices = self._choices(reply, streamed=False)
        return {**self._head(request_id, streamed=False), "choices": choices, "usage": _usage(reply.usage)}

    def chunks(self, request_id: str, piece: Piece) -> Iterator[Json]:
        head = self._head(request_id, streamed=True)
        if choices := self._choices(piece, streamed=True):
            yield {**head, "choices": choices}
        if piece.usage and self._body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": _usage(piece.usage)}

    def _head(self, request_id: str, streamed: bool) -> Json:
        assert self._table.model
        return {
            "id": f"{self.prefix}-{request_id}",
            "object": self.objects[streamed],
            "created": self._created,
            "model": self._table.model.name,
        }

    def _choices(self, piece: Piece, streamed: bool) -> list[Json]:
        if (content := self.content(piece, streamed)) is None:
            return []
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish_reason}
        return [{**choice, "token_ids": piece.token_ids} if self._body.return_token_ids else choice]


class ChatFormat(CompletionFormat):
    prefix = "chatcmpl"
    objects = "chat.completion", "chat.completion.chunk"

    def content(self, piece: Piece, streamed: bool) -> Json:
        message = {"role": "assistant", "content": piece.text}
        if not streamed:
            return {"message": message}
        return {"delta": {"content": piece.text} if piece.token_ids else message}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def add_openai_routes(app: FastAPI, table: RequestTable) -> None:
    started = int(time.time())

    def check_model(name: str | None) -> None:
        if name and table.model and name != table.model.name:
            raise RequestError(f"there is no model {name[:200]}; this server has {table.model.name}", "unknown_model")

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Reply:
        check_model(body.model)
        ask = Ask.model_construct(prompt=body.prompt, sampling=body.sampling())
        return Reply(table, ask, CompletionFormat(body, table), body.stream)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Reply:
        check_model(body.model)
        ask = Ask.model_construct(messages=body.messages, sampling=body.sampling())
        return Reply(table, ask, ChatFormat(body, table), body.stream)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(None)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str | None) -> Json:
        check_model(name)
        if table.model is None:
            raise RequestError("there is no scheduler yet, and it names the model", "unavailable")
        facts = {"created": started, "owned_by": "tokenbus", "max_model_len": table.model.max_total_tokens}
        return {"id": table.model.name, "object": "model", **facts}
