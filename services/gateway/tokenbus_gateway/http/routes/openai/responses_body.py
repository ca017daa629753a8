"""The request body of /v1/responses, and its conversion to a chat."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from tokenbus_common.protocol.request import (
    MAX_MESSAGE_PARTS,
    MAX_MESSAGES,
    MAX_TOOL_VALUES,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    Function,
    InferenceRequest,
)
from tokenbus_common.protocol.validation import Ignored, JsonObject, Schema, at_most, at_most_nested, at_most_values
from tokenbus_gateway.http.response import Json
from tokenbus_gateway.http.routes.openai import unserved
from tokenbus_gateway.http.routes.openai.fields import OpenAIBody


class ContentPart(Schema):
    type: Literal["input_text", "output_text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


def _text_to_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


ContentParts = Annotated[list[ContentPart], Field(fail_fast=True)]
Content = Annotated[ContentParts, BeforeValidator(_text_to_parts, json_schema_input_type=str | ContentParts)]


class Item(Schema):
    id: Ignored = None
    status: Ignored = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Ignored = None


class FunctionCallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Item):
    """Earlier reasoning is left out of the prompt."""

    type: Literal["reasoning"]
    summary: Ignored = None
    content: Ignored = None


def _item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    item_type = item.get("type") or "message"
    return item_type if isinstance(item_type, str) else None


def _text_to_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="its type must be message, function_call, function_call_output or reasoning",
    ),
]
InputItems = Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]
IncludeOption = Literal["message.output_text.logprobs", "reasoning.encrypted_content"]


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(Schema):
    type: Literal["function"]
    name: str


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: Ignored = None
    strict: Ignored = None
    json_schema: Annotated[JsonObject | None, Field(alias="schema")] = None

    def to_structured_outputs(self) -> Json | None:
        if self.type == "json_schema":
            return {"json": self.json_schema}
        if self.type == "json_object":
            return {"json_object": True}
        return None


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ResponsesBody(OpenAIBody):
    unserved_fields = unserved.RESPONSES

    input: Annotated[
        InputItems,
        at_most_nested(MAX_MESSAGE_PARTS, fields=("content", "output"), what="parts"),
        at_most(MAX_MESSAGES),
        BeforeValidator(_text_to_items, json_schema_input_type=str | InputItems),
    ]
    instructions: str | None = None
    tools: Annotated[
        list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True), at_most_values(MAX_TOOL_VALUES)
    ] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    text: TextOptions = TextOptions()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    watermark: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    include: Annotated[list[IncludeOption], Field(fail_fast=True)] = []
    stream: bool = False
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    def to_request(self) -> InferenceRequest:
        """Raises ValidationError for what a chat or the sampling parameters do not allow."""
        chat = {
            "messages": self._chat_messages(),
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": self._chat_tool_choice(),
            **self.model_dump(include={"parallel_tool_calls", "chat_template_kwargs"}),
        }
        sampling = {
            "max_tokens": self.max_output_tokens,
            "structured_outputs": self.text.format.to_structured_outputs(),
            "logprobs": self._num_top_logprobs(),
            **self.model_dump(include={"temperature", "top_p", "seed", "watermark"}),
        }
        return InferenceRequest.model_validate({"model": self.model, "chat": chat, "sampling": sampling})

    def _num_top_logprobs(self) -> int | None:
        """None if no logprobs are wanted."""
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if "message.output_text.logprobs" in self.include else None

    def _chat_tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, NamedFunction):
            return {"function": {"name": self.tool_choice.name}}
        return self.tool_choice

    def _chat_messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            match item:
                case MessageItem():
                    messages.append({"role": item.role, "content": _join_text(item.content)})
                case FunctionCallOutputItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _join_text(item.output)})
                case FunctionCallItem():
                    # In a chat, a call is part of an assistant message.
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant"})
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    messages[-1].setdefault("tool_calls", []).append(call)
        return messages


def _join_text(parts: list[ContentPart]) -> str:
    return "\n".join(part.text for part in parts)
