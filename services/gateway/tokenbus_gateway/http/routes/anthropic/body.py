"""The request bodies of the Messages API, and their conversion to a chat."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Discriminator, Field, Tag, model_validator

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import (
    MAX_TOOL_VALUES,
    MAX_TOOLS,
    Chat,
    InferenceRequest,
    ReasoningEffort,
    SamplingParams,
    StopStrings,
    ToolName,
)
from tokenbus_common.protocol.validation import Hint, JsonObject, Schema, at_most, at_most_values, ignore
from tokenbus_gateway.http.routes.anthropic.history import Messages, SystemContent, to_chat_messages
from tokenbus_gateway.http.routes.openai import unserved


class CustomTool(Schema):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: JsonObject
    input_examples: list[Any] = []
    strict: bool | None = None
    cache_control: Hint = None

    def to_chat_tool(self) -> Json:
        description = self.description
        if self.input_examples:  # Chat templates have no field for them.
            description += f"\nExample inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
        function = {
            "name": self.name,
            "description": description or None,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"function": function}


class BuiltInTool(Schema):
    """A tool that Anthropic runs, such as web_search, or whose schema only its models know. It is left out."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _keep_only_type(cls, fields: Json) -> Json:
        return {"type": fields["type"]}

    @model_validator(mode="after")
    def _report_as_ignored(self) -> Self:
        if not ignore(self.type):
            raise ValueError("only custom tools are supported")
        return self


def _tool_kind(tool: Any) -> str:
    is_built_in = isinstance(tool, dict) and tool.get("type") not in (None, "custom")
    return "built_in" if is_built_in else "custom"


AnyTool = Annotated[
    Annotated[CustomTool, Tag("custom")] | Annotated[BuiltInTool, Tag("built_in")], Discriminator(_tool_kind)
]


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name_matches_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool, and no other, needs a name")
        return self

    def to_chat_tool_choice(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Schema):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Hint = None  # Only `max_tokens` limits the reasoning.
    display: Hint = None  # The reasoning is always sent, since the server keeps no copy for the next turn.


class OutputFormat(Schema):
    type: Literal["json_schema"]
    json_schema: Annotated[JsonObject, Field(alias="schema")]


class OutputConfig(Schema):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Schema):
    """The fields that decide the prompt."""

    model: str | None = None
    system: SystemContent = []
    messages: Messages
    tools: Annotated[list[AnyTool], Field(fail_fast=True), at_most_values(MAX_TOOL_VALUES), at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    chat_template_kwargs: JsonObject = {}
    cache_control: Hint = None

    def to_chat(self) -> Chat:
        """Raises ValidationError for what a chat does not allow."""
        messages = to_chat_messages(self.system, self.messages)
        if not messages:
            raise RequestError("messages: they are all empty")
        last = messages[-1]
        has_prefill = last["role"] == "assistant" and not last["tool_calls"]
        if has_prefill and not last["content"] and len(messages) > 1:  # There is nothing to continue.
            messages.pop()
            has_prefill = False

        output_format = self.output_config.format or self.output_format
        chat = {
            "messages": messages,
            "continue_final_message": has_prefill,
            "tools": [tool.to_chat_tool() for tool in self.tools if isinstance(tool, CustomTool)],
            "tool_choice": self.tool_choice.to_chat_tool_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": {"json": output_format.json_schema} if output_format else None,
            "reasoning_effort": self._reasoning_effort(),
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return Chat.model_validate(chat)

    def _reasoning_effort(self) -> ReasoningEffort | None:
        """A request that says nothing of thinking gets none, since its client expects the first block to be text."""
        effort = self.output_config.effort
        if self.thinking:
            return "none" if self.thinking.type == "disabled" else effort or "medium"
        if effort or self.chat_template_kwargs:
            return effort
        return "none"


class MessagesBody(SamplingParams, CountTokensBody):
    unserved_fields = {
        **unserved.SAMPLING,
        # These need stored state, or work that Anthropic's servers do.
        "container": (),
        "compaction": (),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    stop: Annotated[StopStrings, Field(validation_alias=AliasChoices("stop_sequences", "stop"))] = []
    stream: bool = False
    metadata: Hint = None
    service_tier: Hint = None
    # A message has no place for what these two would add.
    logprobs: None = None
    echo: Literal[False] = False

    def to_request(self) -> InferenceRequest:
        sampling = SamplingParams.model_construct(**self.given_fields())
        return InferenceRequest(model=self.model, chat=self.to_chat(), sampling=sampling)
