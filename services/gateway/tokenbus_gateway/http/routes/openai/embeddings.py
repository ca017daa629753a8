"""/v1/embeddings"""

import base64
import struct
from typing import Annotated, Literal

from fastapi import FastAPI
from pydantic import Field

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json, Reply, ResponseFormatter
from tokenbus_gateway.http.routes.openai.choices import IgnoredFields, Prompts
from tokenbus_gateway.http.routes.openai.models import check_model, served_model
from tokenbus_gateway.output import OutputChunk

MAX_INPUTS = 2048


class EmbeddingBody(IgnoredFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    truncate_prompt_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None


class EmbeddingFormat(ResponseFormatter):
    def __init__(self, body: EmbeddingBody, table: RequestTable) -> None:
        self._body, self._table = body, table

    def whole(self, replies: list[OutputChunk]) -> Json:
        tokens = sum(reply.usage.prompt_tokens for reply in replies if reply.usage)
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(reply.vector or [])}
            for index, reply in enumerate(replies)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": served_model(self._table).name, "data": data, "usage": usage}

    def _encoded(self, vector: list[float]) -> list[float] | str:
        if self._body.encoding_format == "float":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Reply:
        check_model(table, body.model)
        if len(body.input) > MAX_INPUTS:
            raise RequestError(f"input has {len(body.input)} entries; the limit is {MAX_INPUTS}")
        sampling = SamplingParams(truncate_prompt_tokens=body.truncate_prompt_tokens)
        asks = [
            InferenceRequest.model_construct(task="embed", prompt=prompt, sampling=sampling) for prompt in body.input
        ]
        return Reply(table, asks, EmbeddingFormat(body, table))
