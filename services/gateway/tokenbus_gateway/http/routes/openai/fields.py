"""The request fields that several OpenAI routes share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenbus_common.protocol.request import (
    ChoiceStrings,
    GrammarText,
    Prompt,
    ReasoningEffort,
    Regex,
    SamplingParams,
    SchemaOrText,
    StructuredOutputs,
)
from tokenbus_common.protocol.validation import Hint, Ignored, JsonObject, Schema, UnservedFields

MAX_CHOICES = 128  # of one HTTP request: its prompts times n
# Each with the field of StructuredOutputs that it sets.
GUIDED_FIELDS = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


def _wrap_single_prompt(value: Any) -> Any:
    is_list_of_prompts = isinstance(value, list) and len(value) > 0 and isinstance(value[0], str | list)
    return value if is_list_of_prompts else [value]


Prompts = Annotated[list[Prompt], Field(fail_fast=True)]
# This goes last in a field's annotation and so runs first. A limit then counts prompts, and not one prompt's tokens.
ONE_OR_MANY = BeforeValidator(_wrap_single_prompt, json_schema_input_type=Prompt | list[Prompt])


class OpenAIBody(Schema):
    """The model, and the fields that clients send by habit and that change no reply."""

    model: str | None = None
    user: Hint = None
    metadata: Hint = None
    safety_identifier: Hint = None
    prompt_cache_key: Hint = None
    service_tier: Hint = None
    store: Hint = None


class Reasoning(Schema):
    unserved_fields: ClassVar[UnservedFields] = {"max_tokens": (), "exclude": (False,)}  # OpenRouter's

    effort: ReasoningEffort | None = None
    enabled: bool | None = None  # OpenRouter's switch

    def to_effort(self) -> ReasoningEffort | None:
        if self.enabled is None:
            return self.effort
        return (self.effort or "medium") if self.enabled else "none"


class JsonSchema(Schema):
    name: Ignored = None
    description: Ignored = None
    strict: bool = False
    json_schema: Annotated[JsonObject, Field(alias="schema")]


class ResponseFormat(Schema):
    unserved_fields: ClassVar[UnservedFields] = {"schema": ()}  # llama.cpp's, beside the type json_object

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        needs_schema = self.type == "json_schema"
        has_schema = self.json_schema is not None
        if needs_schema != has_schema:
            raise ValueError("the type json_schema, and no other, needs a json_schema")
        return self

    def to_structured_outputs(self) -> StructuredOutputs | None:
        if self.json_schema:
            return StructuredOutputs.model_construct(
                json_schema=self.json_schema.json_schema, strict=self.json_schema.strict
            )
        if self.type == "json_object":
            return StructuredOutputs(json_object=True)
        return None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # every chunk has the usage so far
    include_obfuscation: Hint = None


class ChoicesBody(SamplingParams, OpenAIBody):
    """The fields that completions and chat completions share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat()
    # vLLM's older names for the fields of structured_outputs.
    guided_json: SchemaOrText | None = None
    guided_regex: Regex | None = None
    guided_choice: ChoiceStrings | None = None
    guided_grammar: GrammarText | None = None

    @model_validator(mode="after")
    def _check_one_constraint(self) -> Self:
        names = [name for name in ("structured_outputs", *GUIDED_FIELDS) if getattr(self, name) is not None]
        if self.response_format.type != "text":
            names.insert(0, "response_format")
        if len(names) > 1:
            raise ValueError(f"{names[1]}: give {names[0]} or {names[1]}, not both")
        return self

    def sampling_per_choice(self, **overrides: Any) -> list[SamplingParams]:
        """The sampling parameters of each of a prompt's n choices. Their seeds count up from the request's seed."""
        fields = self.given_fields() | overrides
        for guided_name, name in GUIDED_FIELDS.items():
            if (constraint := getattr(self, guided_name)) is not None:
                fields["structured_outputs"] = StructuredOutputs.model_construct(**{name: constraint})
        first = SamplingParams.model_construct(**fields)
        if self.seed is None:
            return [first] * self.n
        seeds = [(self.seed + offset) % 2**64 for offset in range(1, self.n)]
        return [first, *(first.model_copy(update={"seed": seed}) for seed in seeds)]
