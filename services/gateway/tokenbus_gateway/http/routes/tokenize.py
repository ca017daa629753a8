"""/tokenize and /detokenize, as vLLM has them."""

from fastapi import FastAPI

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import Chat, ChatMessages, Conversation, InferenceRequest, TokenIds
from tokenbus_common.protocol.validation import Schema
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import InferenceResponse, ResponseFormatter
from tokenbus_gateway.http.routes.openai import unserved
from tokenbus_gateway.output import OutputChunk


class TokenizeBody(Conversation):
    unserved_fields = unserved.TOKENIZE

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: ChatMessages = []  # empty only beside a prompt


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: TokenIds


class TokenizeFormatter(ResponseFormatter):
    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        token_ids = outputs[0].token_ids
        max_model_len = self.model.max_total_tokens
        return {"tokens": token_ids, "count": len(token_ids), "max_model_len": max_model_len}


class DetokenizeFormatter(ResponseFormatter):
    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        return {"prompt": outputs[0].text}


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> InferenceResponse:
        chat = Chat.of(body) if body.messages else None
        request = InferenceRequest(
            task="tokenize", model=body.model, prompt=body.prompt, chat=chat, add_special_tokens=body.add_special_tokens
        )
        return InferenceResponse(table, [request], TokenizeFormatter())

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> InferenceResponse:
        request = InferenceRequest(task="detokenize", model=body.model, prompt=body.tokens)
        return InferenceResponse(table, [request], DetokenizeFormatter())
