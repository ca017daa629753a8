"""/v1/embeddings"""

import base64
import struct
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from pydantic_core import to_json

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import InferenceRequest, PositiveInt32, PromptName, SamplingParams, Truncation
from tokenbus_common.protocol.validation import at_most
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import InferenceResponse, ResponseFormatter
from tokenbus_gateway.http.routes.openai import unserved
from tokenbus_gateway.http.routes.openai.fields import ONE_OR_MANY, OpenAIBody, Prompts
from tokenbus_gateway.output import OutputChunk

MAX_INPUTS = 2048

# As Cohere's, Voyage's and NVIDIA's clients send it.
InputType = Literal["query", "search_query", "document", "passage", "search_document"]
QUERY_INPUT_TYPES = ("query", "search_query")


class EmbeddingBody(OpenAIBody):
    unserved_fields = unserved.EMBEDDINGS

    input: Annotated[Prompts, at_most(MAX_INPUTS), ONE_OR_MANY]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt32 | None = None
    prompt_name: PromptName | None = None
    input_type: InputType | None = None
    truncate_prompt_tokens: Truncation | None = None

    def to_requests(self) -> list[InferenceRequest]:
        sampling = SamplingParams(truncate_prompt_tokens=self.truncate_prompt_tokens)
        return [
            InferenceRequest.model_construct(
                model=self.model,
                task="embed",
                prompt=prompt,
                sampling=sampling,
                dimensions=self.dimensions,
                prompt_name=self._chosen_prompt_name(),
            )
            for prompt in self.input
        ]

    def _chosen_prompt_name(self) -> str | None:
        """As in sentence-transformers' `encode_query` and `encode_document`, a `prompt_name` comes first."""
        if self.prompt_name is not None or self.input_type is None:
            return self.prompt_name
        return "query" if self.input_type in QUERY_INPUT_TYPES else "document"


class EmbeddingFormatter(ResponseFormatter):
    choice_name = "input"

    def __init__(self, body: EmbeddingBody) -> None:
        self._encoding_format = body.encoding_format

    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        num_tokens = sum(output.usage.prompt_tokens for output in outputs if output.usage)
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(output.vector or [])}
            for index, output in enumerate(outputs)
        ]
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return {"object": "list", "model": self.model.name, "data": data, "usage": usage}

    def serialize(self, body: Any) -> bytes:
        """All streams wait meanwhile, and the standard library takes eight times as long over millions of floats."""
        return to_json(body)

    def _encode(self, embedding: list[float]) -> list[float] | str:
        if self._encoding_format == "float":
            return embedding
        float32_bytes = struct.pack(f"<{len(embedding)}f", *embedding)
        return base64.b64encode(float32_bytes).decode()


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> InferenceResponse:
        return InferenceResponse(table, body.to_requests(), EmbeddingFormatter(body))
