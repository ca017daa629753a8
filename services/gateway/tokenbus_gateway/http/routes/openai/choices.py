"""What completions and chat completions share: their common fields, and a reply made of choices."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import Ignored, JsonObject, Prompt, SamplingParams, Schema, StructuredOutputs
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json, ResponseFormatter, event
from tokenbus_gateway.http.routes.openai.models import served_name
from tokenbus_gateway.output import OutputChunk, Usage

MAX_CHOICES = 128  # of one request: its prompts times n


def _as_a_list(prompts: Any) -> Any:
    return prompts if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list) else [prompts]


Prompts = Annotated[
    list[Prompt], Field(fail_fast=True), BeforeValidator(_as_a_list, json_schema_input_type=Prompt | list[Prompt])
]


class IgnoredFields(Schema):
    """The model, and what clients send by habit and changes no reply."""

    model: str | None = None
    user: Ignored = None
    metadata: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None


class JsonSchema(Schema):
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None  # a schema always holds
    json_schema: Annotated[JsonObject, Field(alias="schema")]


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_with_its_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema, and no other, needs a json_schema")
        return self

    def structure(self) -> StructuredOutputs | None:
        if self.json_schema:
            return StructuredOutputs.model_construct(json_schema=self.json_schema.json_schema)
        return StructuredOutputs(json_object=True) if self.type == "json_object" else None


class StreamOptions(Schema):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class Body(SamplingParams, IgnoredFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat()

    def samplings(self, **changes: Any) -> list[SamplingParams]:
        """One for each choice. Their seeds count up from the request's."""
        fields = {name: getattr(self, name) for name in SamplingParams.model_fields} | changes
        if structure := self.response_format.structure():
            if self.structured_outputs:
                raise RequestError("give response_format or structured_outputs, not both")
            fields["structured_outputs"] = structure
        seeds = [self.seed, *(None if self.seed is None else (self.seed + each) % 2**64 for each in range(1, self.n))]
        return [SamplingParams.model_construct(**fields).model_copy(update={"seed": seed}) for seed in seeds]


class ChoicesFormat(ResponseFormatter):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # whole, and streamed

    def __init__(self, body: Body, table: RequestTable) -> None:
        self.body, self._table, self._created = body, table, int(time.time())
        self._usages: dict[int, Usage] = {}

    def content(self, choice: int, piece: OutputChunk, streamed: bool) -> Json | None:
        raise NotImplementedError

    def whole(self, replies: list[OutputChunk]) -> Json:
        choices = [self._choice(choice, reply, streamed=False) for choice, reply in enumerate(replies)]
        return {**self._head(streamed=False), "choices": choices, "usage": self._usage()}

    def events(self, choice: int, piece: OutputChunk) -> Iterator[str]:
        if worded := self._choice(choice, piece, streamed=True):
            yield event({**self._head(streamed=True), "choices": [worded]})

    def closing(self, error: RequestError | None) -> Iterator[str]:
        if self.body.stream_options.include_usage and not error:
            yield event({**self._head(streamed=True), "choices": [], "usage": self._usage()})
        yield from super().closing(error)

    def _head(self, streamed: bool) -> Json:
        model = served_name(self._table, self.body.model)
        return {
            "id": f"{self.prefix}-{self.id}",
            "object": self.objects[streamed],
            "created": self._created,
            "model": model,
        }

    def _choice(self, choice: int, piece: OutputChunk, streamed: bool) -> Json | None:
        if piece.usage:
            self._usages[choice] = piece.usage
        if (content := self.content(choice, piece, streamed)) is None:
            return None
        worded = {"index": choice, **content, "finish_reason": piece.finish_reason}
        return {**worded, "token_ids": piece.token_ids} if self.body.return_token_ids else worded

    def _usage(self) -> Json:
        firsts = [usage for choice, usage in self._usages.items() if choice % self.body.n == 0]  # a prompt counts once
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.completion_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        }
