"""The routes of Text Generation Inference."""

import secrets
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from pydantic import Field

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.output import TokenLogprob
from tokenbus_common.protocol.request import MAX_STOP_STRINGS, MAX_TOP_LOGPROBS, InferenceRequest, Schema
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import tgi_error_body
from tokenbus_gateway.http.response import Json, Reply, ResponseFormatter, event
from tokenbus_gateway.http.routes.openai.models import served_model
from tokenbus_gateway.output import OutputChunk, join


class Grammar(Schema):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def structure(self) -> Json:
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"json": self.value.get("schema")}
        return {"regex" if self.type == "regex" else "json": self.value}


class Parameters(Schema):
    max_new_tokens: Annotated[int, Field(ge=1)] = 100
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] = []
    truncate: int | None = None
    grammar: Grammar | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    best_of: Literal[1] = 1
    watermark: bool = False
    adapter_id: str | None = None


class GenerateBody(Schema):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False  # for POST /


class TgiFormat(ResponseFormatter):
    def __init__(self, body: GenerateBody, stream: bool, listed: bool) -> None:
        self._body, self._given, self._listed = body, body.parameters, listed
        given = body.parameters
        self._detailed = given.details or given.decoder_input_details
        # As in TGI, any setting of the sampler turns sampling on.
        samples = given.do_sample or given.temperature not in (None, 1) or given.top_k or given.top_p not in (None, 1)
        self._seed = None if not samples else secrets.randbits(63) if given.seed is None else given.seed
        sampling = {
            **given.model_dump(include={"top_k", "top_p", "repetition_penalty", "frequency_penalty", "stop"}),
            "temperature": given.temperature if samples else 0,
            "seed": self._seed,
            "watermark": given.watermark,
            "max_tokens": given.max_new_tokens,
            "include_stop_str_in_output": True,
            "truncate_prompt_tokens": given.truncate,
            "structured_outputs": given.grammar and given.grammar.structure(),
            "logprobs": given.top_n_tokens if stream or self._detailed else None,
            "echo": given.decoder_input_details,
        }
        if stream and given.decoder_input_details:
            raise RequestError("decoder_input_details cannot be used with a stream")
        self.ask = InferenceRequest.model_validate(
            {"model": given.adapter_id, "prompt": body.inputs, "sampling": sampling}
        )
        self._pieces: list[OutputChunk] = []

    def whole(self, replies: list[OutputChunk]) -> Any:
        (reply,), worded = replies, dict[str, Any](generated_text=self._text(replies[0]))
        if self._detailed:
            worded["details"] = {
                **self._details(reply),
                "prefill": [_token(detail.chosen) for detail in reply.extra.prompt_logprobs],
                "tokens": [_token(detail.chosen) for detail in reply.extra.logprobs],
                "top_tokens": [list(map(_token, top)) for detail in reply.extra.logprobs if (top := detail.top)],
            }
        return [worded] if self._listed else worded

    def events(self, choice: int, piece: OutputChunk) -> Iterator[str]:
        for detail in piece.extra.logprobs:
            self._pieces.append(piece)
            chosen = detail.chosen
            token = _token(chosen) if chosen.special and not piece.text else {**_token(chosen), "text": piece.text}
            yield event(
                {
                    "index": len(self._pieces),
                    "token": token,
                    "top_tokens": list(map(_token, detail.top)),
                    "generated_text": self._text(join(self._pieces)) if piece.usage else None,
                    "details": self._details(piece) if piece.usage and self._detailed else None,
                }
            )

    def closing(self, error: RequestError | None) -> Iterator[str]:
        if error:
            yield event(tgi_error_body(error))

    def _text(self, reply: OutputChunk) -> str:
        return self._body.inputs + reply.text if self._given.return_full_text else reply.text

    def _details(self, last: OutputChunk) -> Json:
        assert last.usage
        reason = "length" if last.finish_reason == "length" else "stop_sequence" if last.at_stop_string else "eos_token"
        counts = {"generated_tokens": last.usage.completion_tokens, "input_length": last.usage.prompt_tokens}
        return {"finish_reason": reason, **counts, "seed": self._seed}


def _token(token: TokenLogprob) -> Json:
    text = token.bytes.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}


def add_routes(app: FastAPI, table: RequestTable, settings: GatewaySettings) -> None:
    def reply(body: GenerateBody, stream: bool, listed: bool = False) -> Reply:
        form = TgiFormat(body, stream, listed)
        return Reply(table, [form.ask], form, stream)

    @app.post("/generate")
    async def generate(body: GenerateBody) -> Reply:
        return reply(body, stream=False)

    @app.post("/generate_stream")
    async def generate_stream(body: GenerateBody) -> Reply:
        return reply(body, stream=True)

    @app.post("/")
    async def either(body: GenerateBody) -> Reply:
        return reply(body, body.stream, listed=True)

    @app.get("/info")
    async def info() -> Json:
        model = served_model(table)
        return {
            "model_id": model.name,
            "model_sha": model.commit,
            "model_pipeline_tag": "feature-extraction" if model.is_embedding_model else "text-generation",
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": 1,
            "max_stop_sequences": MAX_STOP_STRINGS,
            "max_top_n_tokens": MAX_TOP_LOGPROBS,
            "max_input_tokens": model.max_input_tokens,
            "max_total_tokens": model.max_total_tokens,
            "router": "tokenbus",
            "version": version("tokenbus"),
        }
