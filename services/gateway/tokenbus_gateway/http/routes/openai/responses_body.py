"""The request body of /v1/responses, and its conversion to a chat."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tokenbus_common.protocol.request import (
    MAX_TOP_LOGPROBS,
    InferenceRequest,
    PositiveInt32,
    SamplingParams,
    StructuredOutputs,
)
from tokenbus_common.protocol.validation import Ignored, JsonObject, Schema, ignore
from tokenbus_gateway.http.routes.openai import unserved
from tokenbus_gateway.http.routes.openai.fields import OpenAIBody, Reasoning
from tokenbus_gateway.http.routes.openai.responses_input import AdditionalToolsItem, Input, to_chat_messages
from tokenbus_gateway.http.routes.openai.responses_tools import ToolChoice, Tools, ToolSet

INCLUDE_LOGPROBS = "message.output_text.logprobs"
# Reasoning comes back as plain text, which serves a client as well as the encrypted form does.
SERVED_INCLUDES = (INCLUDE_LOGPROBS, "reasoning.encrypted_content")
MAX_INCLUDES = 64


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Ignored = None
    description: Ignored = None
    strict: bool = False
    json_schema: Annotated[JsonObject | None, Field(alias="schema")] = None

    @model_validator(mode="after")
    def _check_has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    def to_structured_outputs(self) -> StructuredOutputs | None:
        if self.type == "json_schema":
            return StructuredOutputs.model_construct(json_schema=self.json_schema, strict=self.strict)
        if self.type == "json_object":
            return StructuredOutputs(json_object=True)
        return None


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ResponsesBody(SamplingParams, OpenAIBody):
    unserved_fields = unserved.RESPONSES

    input: Input
    instructions: str | None = None
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: JsonObject = {}
    text: TextOptions = TextOptions()
    max_output_tokens: PositiveInt32 | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    include: Annotated[list[str], Field(max_length=MAX_INCLUDES, fail_fast=True)] = []
    stream: bool = False
    echo: Literal[False] = False
    background: Literal[False] = False
    truncation: Literal["disabled", "auto"] = "disabled"

    @model_validator(mode="after")
    def _report_ignored_values(self) -> Self:
        if self.truncation == "auto" and not ignore("truncation"):
            raise ValueError("truncation: only disabled is supported")
        for index, option in enumerate(self.include):
            if option not in SERVED_INCLUDES and not ignore(option):
                raise ValueError(f"include.{index}: {option[:64]} is not supported")
        return self

    @cached_property
    def tool_set(self) -> ToolSet:
        added_tools = [tool for item in self.input if isinstance(item, AdditionalToolsItem) for tool in item.tools]
        return ToolSet(self.tools + added_tools)

    def to_request(self) -> InferenceRequest:
        """Raises ValidationError for what a chat does not allow."""
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = {
            "messages": instructions + to_chat_messages(self.input),
            "tools": [{"function": function} for function in self.tool_set.functions],
            "tool_choice": self.tool_set.chat_tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.to_structured_outputs(),
            "reasoning_effort": self.reasoning.to_effort(),
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        sampling_fields = self.given_fields()
        sampling_fields["max_tokens"] = self.max_output_tokens or self.max_tokens
        sampling_fields["logprobs"] = self._num_top_logprobs()
        sampling = SamplingParams.model_construct(**sampling_fields)
        return InferenceRequest.model_validate({"model": self.model, "chat": chat, "sampling": sampling})

    def _num_top_logprobs(self) -> int | None:
        """None if no logprobs are wanted."""
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if INCLUDE_LOGPROBS in self.include else self.logprobs
