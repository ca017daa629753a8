"""/v1/rerank, in the shape that Cohere's, Jina's and vLLM's clients share."""

from typing import Annotated, ClassVar

from fastapi import FastAPI
from pydantic import BeforeValidator, Field

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import InferenceRequest, PositiveInt32, SamplingParams, Truncation
from tokenbus_common.protocol.validation import UnservedFields, at_most
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import InferenceResponse, ResponseFormatter
from tokenbus_gateway.http.routes.openai.embeddings import MAX_INPUTS
from tokenbus_gateway.http.routes.openai.fields import OpenAIBody
from tokenbus_gateway.output import OutputChunk

PATHS = ("/rerank", "/v1/rerank", "/v2/rerank")


def _unwrap_text(document: object) -> object:
    return document.get("text", document) if isinstance(document, dict) else document


Document = Annotated[str, BeforeValidator(_unwrap_text)]  # a text, or an object with a `text`


class RerankBody(OpenAIBody):
    unserved_fields: ClassVar[UnservedFields] = {
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
    }

    query: str
    documents: Annotated[list[Document], Field(min_length=1, fail_fast=True), at_most(MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=0)] | None = None  # As in vLLM, 0 stands for all.
    max_tokens_per_doc: PositiveInt32 | None = None
    return_documents: bool = True
    truncate_prompt_tokens: Truncation | None = None

    def to_requests(self) -> list[InferenceRequest]:
        sampling = SamplingParams(truncate_prompt_tokens=self.truncate_prompt_tokens)
        return [
            InferenceRequest.model_construct(
                model=self.model,
                task="rerank",
                query=self.query,
                prompt=document,
                max_document_tokens=self.max_tokens_per_doc,
                sampling=sampling,
            )
            for document in self.documents
        ]


class RerankFormatter(ResponseFormatter):
    choice_name = "document"

    def __init__(self, body: RerankBody) -> None:
        self._body = body

    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        results = []
        for index, output in enumerate(outputs):
            assert output.vector
            result: Json = {"index": index, "relevance_score": output.vector[0]}
            if self._body.return_documents:
                result["document"] = {"text": self._body.documents[index]}
            results.append(result)
        results.sort(key=lambda result: -result["relevance_score"])
        num_tokens = sum(output.usage.prompt_tokens for output in outputs if output.usage)
        return {
            "id": f"rerank-{self.request_id}",
            "model": self.model.name,
            "results": results[: self._body.top_n or None],
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }


def add_routes(app: FastAPI, table: RequestTable) -> None:
    async def rerank(body: RerankBody) -> InferenceResponse:
        return InferenceResponse(table, body.to_requests(), RerankFormatter(body))

    for path in PATHS:
        app.post(path)(rerank)
