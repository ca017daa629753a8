"""The routes of Text Generation Inference (TGI)."""

import secrets
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any, ClassVar, Literal

from fastapi import FastAPI, Query
from pydantic import Field

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.model.generation_config import SAMPLING_FIELDS
from tokenbus_common.protocol.output import TokenLogprob
from tokenbus_common.protocol.request import MAX_STOP_STRINGS, MAX_TOP_LOGPROBS, InferenceRequest, SamplingParams
from tokenbus_common.protocol.validation import Schema, UnservedFields, at_most
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import tgi_error_body
from tokenbus_gateway.http.response import InferenceResponse, ResponseFormatter, sse_event
from tokenbus_gateway.output import OutputChunk, join

# These routes have defaults of their own, so every field that generation_config.json could fill in is set.
SAMPLING_DEFAULTS = SamplingParams().model_dump(include=set(SAMPLING_FIELDS))
PIPELINE_TAGS = {"generate": "text-generation", "embed": "feature-extraction", "rerank": "text-ranking"}


class Grammar(Schema):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def to_structured_outputs(self) -> Json:
        if self.type == "regex":
            return {"regex": self.value}
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"json": self.value.get("schema")}
        return {"json": self.value}


class Parameters(Schema):
    unserved_fields: ClassVar[UnservedFields] = {"typical_p": (1,)}

    max_new_tokens: Annotated[int, Field(ge=1)] = 100
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Annotated[list[str], Field(fail_fast=True), at_most(MAX_STOP_STRINGS)] = []
    truncate: int | None = None
    grammar: Grammar | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    best_of: Literal[1] = 1
    watermark: bool = False
    adapter_id: str | None = None

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details

    @property
    def is_greedy(self) -> bool:
        """As in TGI, any setting of the sampler turns sampling on."""
        sets_sampler = self.temperature not in (None, 1) or self.top_k not in (None, 0) or self.top_p not in (None, 1)
        return not (self.do_sample or sets_sampler)

    def choose_seed(self) -> int | None:
        """The seed is drawn here and not in the request table, because the response reports it."""
        if self.is_greedy:
            return None
        return secrets.randbits(63) if self.seed is None else self.seed


class GenerateBody(Schema):
    inputs: str
    model: str | None = None  # `parameters.adapter_id` goes first, since an adapter's name picks its model too
    parameters: Parameters = Parameters()
    stream: bool = False  # /generate_stream always streams

    def to_request(self, *, stream: bool) -> InferenceRequest:
        """Raises ValidationError for a parameter that is out of range."""
        parameters = self.parameters
        if stream and parameters.decoder_input_details:
            raise RequestError("decoder_input_details cannot be used with a stream")
        needs_logprobs = stream or parameters.wants_details
        sampling = {
            **parameters.model_dump(include={"top_k", "top_p", "repetition_penalty", "frequency_penalty", "stop"}),
            "temperature": 0 if parameters.is_greedy else parameters.temperature,
            "seed": parameters.choose_seed(),
            "watermark": parameters.watermark,
            "max_tokens": parameters.max_new_tokens,
            "include_stop_str_in_output": True,
            "truncate_prompt_tokens": parameters.truncate,
            "structured_outputs": parameters.grammar.to_structured_outputs() if parameters.grammar else None,
            "logprobs": parameters.top_n_tokens if needs_logprobs else None,
            "echo": parameters.decoder_input_details,
        }
        given = {name: value for name, value in sampling.items() if value is not None}
        model = parameters.adapter_id or self.model
        fields = {"model": model, "prompt": self.inputs, "sampling": SAMPLING_DEFAULTS | given}
        return InferenceRequest.model_validate(fields)


class TgiFormatter(ResponseFormatter):
    def __init__(self, body: GenerateBody, *, seed: int | None, wrap_in_list: bool) -> None:
        self._text_prefix = body.inputs if body.parameters.return_full_text else ""
        self._wants_details = body.parameters.wants_details
        self._seed = seed
        self._wrap_in_list = wrap_in_list
        self._streamed_chunks: list[OutputChunk] = []

    def whole_body(self, outputs: list[OutputChunk]) -> Json | list[Json]:
        (output,) = outputs
        body: Json = {"generated_text": self._text_prefix + output.text}
        if self._wants_details:
            top_tokens = [_token_entries(position.top) for position in output.extra.logprobs]
            body["details"] = {
                **self._details(output),
                "prefill": [_token_entry(position.chosen) for position in output.extra.prompt_logprobs],
                "tokens": [_token_entry(position.chosen) for position in output.extra.logprobs],
                "top_tokens": [entries for entries in top_tokens if entries],
            }
        return [body] if self._wrap_in_list else body

    def chunk_events(self, choice: int, chunk: OutputChunk) -> Iterator[str]:
        # A stream always asks for logprobs, so a chunk has one position, or none if the chunk opens the stream.
        for position in chunk.extra.logprobs:
            self._streamed_chunks.append(chunk)
            token = _token_entry(position.chosen)
            if chunk.text or not token["special"]:
                token["text"] = chunk.text
            event = {
                "index": len(self._streamed_chunks),
                "token": token,
                "top_tokens": _token_entries(position.top),
                "generated_text": None,
                "details": None,
            }
            if chunk.usage:
                event["generated_text"] = self._text_prefix + join(self._streamed_chunks).text
                event["details"] = self._details(chunk) if self._wants_details else None
            yield sse_event(event)

    def final_events(self, error: RequestError | None) -> Iterator[str]:
        if error:
            yield sse_event(tgi_error_body(error))

    def _details(self, last_chunk: OutputChunk) -> Json:
        assert last_chunk.usage
        return {
            "finish_reason": _finish_reason(last_chunk),
            "generated_tokens": last_chunk.usage.completion_tokens,
            "input_length": last_chunk.usage.prompt_tokens,
            "seed": self._seed,
        }


def _finish_reason(last_chunk: OutputChunk) -> str:
    if last_chunk.finish_reason == "length":
        return "length"
    return "stop_sequence" if last_chunk.stop_string else "eos_token"


def _token_entry(token: TokenLogprob) -> Json:
    text = token.bytes.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}


def _token_entries(tokens: list[TokenLogprob]) -> list[Json]:
    return [_token_entry(token) for token in tokens]


def add_routes(app: FastAPI, table: RequestTable) -> None:
    def respond(body: GenerateBody, *, stream: bool, wrap_in_list: bool = False) -> InferenceResponse:
        request = body.to_request(stream=stream)
        formatter = TgiFormatter(body, seed=request.sampling.seed, wrap_in_list=wrap_in_list)
        return InferenceResponse(table, [request], formatter, stream=stream)

    @app.post("/generate")
    async def generate(body: GenerateBody) -> InferenceResponse:
        return respond(body, stream=body.stream)

    @app.post("/generate_stream")
    async def generate_stream(body: GenerateBody) -> InferenceResponse:
        return respond(body, stream=True)

    @app.post("/")
    async def compat_generate(body: GenerateBody) -> InferenceResponse:
        return respond(body, stream=body.stream, wrap_in_list=True)

    @app.get("/info")
    async def info(name: Annotated[str | None, Query(alias="model")] = None) -> Json:
        model = table.catalog.info(name)
        return {
            "model_id": model.name,
            "model_sha": model.commit,
            "model_pipeline_tag": PIPELINE_TAGS[model.task],
            "max_concurrent_requests": table.plan.settings.max_concurrent_requests,
            "max_best_of": 1,
            "max_stop_sequences": MAX_STOP_STRINGS,
            "max_top_n_tokens": MAX_TOP_LOGPROBS,
            "max_input_tokens": model.max_input_tokens,
            "max_total_tokens": model.max_total_tokens,
            "router": "tokenbus",
            "version": version("tokenbus"),
        }
