"""The input items of /v1/responses, and their conversion to the messages of a chat."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, model_validator

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import MAX_MESSAGE_PARTS, MAX_MESSAGES, ImagePart, TextPart
from tokenbus_common.protocol.validation import Hint, Ignored, Schema, at_most, at_most_nested
from tokenbus_gateway.http.routes.content import FILE_ID_REFUSAL, chat_content
from tokenbus_gateway.http.routes.openai.responses_tools import (
    CUSTOM_PARAMETER,
    Hosted,
    Tools,
    check_num_tools,
    function_name,
)
from tokenbus_gateway.images.parts import image_part

# A history that began with another provider may hold these.
HOSTED_ITEM_TYPES = {
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
}
# By an item's type: its tag in InputItem.
_ITEM_KINDS = {
    "message": "message",
    "function_call": "function_call",
    "function_call_output": "call_output",
    "custom_tool_call": "custom_call",
    "custom_tool_call_output": "call_output",
    "reasoning": "reasoning",
    "additional_tools": "additional_tools",
    "agent_message": "agent_message",
}


class TextContent(Schema):
    type: Literal["input_text", "output_text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


class ImageContent(Schema):
    type: Literal["input_image"]
    image_url: str = ""
    file_id: str | None = None
    detail: Hint = None  # The model's own processor decides the size.

    @model_validator(mode="after")
    def _check_has_url(self) -> Self:
        if self.file_id is not None:
            raise ValueError(FILE_ID_REFUSAL)
        if not self.image_url:
            raise ValueError("an image needs an image_url")
        return self


ContentPart = TextContent | ImageContent


class ReasoningPart(Schema):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class AgentPart(Schema):
    """Only OpenAI encrypts what one agent tells another. From this server's models it is plain text."""

    type: Literal["input_text", "encrypted_content"]
    text: Annotated[str, Field(validation_alias=AliasChoices("text", "encrypted_content"))]


def _text_to_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


ContentParts = Annotated[list[Annotated[ContentPart, Field(discriminator="type")]], Field(fail_fast=True)]
Content = Annotated[ContentParts, BeforeValidator(_text_to_parts, json_schema_input_type=str | ContentParts)]
ReasoningParts = Annotated[list[ReasoningPart], Field(fail_fast=True)]


class Item(Schema):
    id: Ignored = None
    status: Ignored = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @model_validator(mode="after")
    def _check_role_of_images(self) -> Self:
        if self.role != "user" and any(isinstance(part, ImageContent) for part in self.content):
            raise ValueError("only a user's message or a call's output may have an image")
        return self


class CallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str = ""
    parsed_arguments: Ignored = None


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""

    @property
    def arguments(self) -> str:
        return json.dumps({CUSTOM_PARAMETER: self.input}, ensure_ascii=False)


class CallOutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: ReasoningParts = []
    summary: ReasoningParts = []  # It stands in for the content, which some clients do not keep.
    encrypted_content: Hint = None


class AdditionalToolsItem(Item):
    type: Literal["additional_tools"]
    role: Ignored = None
    tools: Tools


class AgentMessageItem(Item):
    """A message between Codex's agents."""

    type: Literal["agent_message"]
    author: str
    recipient: Ignored = None
    content: Annotated[list[AgentPart], Field(fail_fast=True)] = []


def _item_kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    item_type = item.get("type") or "message"
    if not isinstance(item_type, str):
        return None
    return "hosted" if item_type in HOSTED_ITEM_TYPES else _ITEM_KINDS.get(item_type)


def _text_to_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def _check_num_additional_tools(items: Any) -> Any:
    if isinstance(items, list):
        groups = [item.get("tools") for item in items if _item_kind(item) == "additional_tools"]
        check_num_tools([tool for group in groups if isinstance(group, list) for tool in group])
    return items


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_call")]
    | Annotated[CallOutputItem, Tag("call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[AdditionalToolsItem, Tag("additional_tools")]
    | Annotated[AgentMessageItem, Tag("agent_message")]
    | Annotated[Hosted, Tag("hosted")],
    Discriminator(
        _item_kind,
        custom_error_type="item_type",
        custom_error_message=f"its type must be one of {', '.join(_ITEM_KINDS)}; nothing is stored to refer to",
    ),
]
InputItems = Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]
# Of these validators, the last runs first.
Input = Annotated[
    InputItems,
    BeforeValidator(_check_num_additional_tools),
    at_most_nested(MAX_MESSAGE_PARTS, fields=("content", "output", "summary"), what="parts"),
    at_most(MAX_MESSAGES),
    BeforeValidator(_text_to_items, json_schema_input_type=str | InputItems),
]


def to_chat_messages(items: list[InputItem]) -> list[Json]:
    """In a chat, a reply's reasoning, text and calls are one message of the assistant's."""
    messages: list[Json] = []
    for item in items:
        match item:
            case MessageItem(role="assistant"):
                _add_to_reply(messages, "content", _join_text(item.content))
            case MessageItem():
                messages.append({"role": item.role, "content": _to_content(item.content)})
            case ReasoningItem():
                if reasoning := _join_text(item.content or item.summary):
                    _add_to_reply(messages, "reasoning_content", reasoning)
            case FunctionCallItem() | CustomCallItem():
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                function = {"name": function_name(item.namespace, item.name), "arguments": item.arguments}
                messages[-1].setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
            case CallOutputItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _to_content(item.output)})
            case AgentMessageItem():
                messages.append({"role": "user", "content": f"From {item.author}:\n{_join_text(item.content)}"})
    for reply in (message for message in messages if message["role"] == "assistant"):
        for field in reply.keys() & {"content", "reasoning_content"}:
            reply[field] = "".join(reply[field])
    return messages


def _add_to_reply(messages: list[Json], field: str, text: str) -> None:
    """A reply ends with its text, unless it has calls: no other message may come between those and their results."""
    last = messages[-1] if messages else {}
    is_open = last.get("role") == "assistant" and ("content" not in last or "tool_calls" in last)
    if not is_open:
        messages.append({"role": "assistant"})
    messages[-1].setdefault(field, []).append(text)


def _to_content(parts: list[ContentPart]) -> str | list[TextPart | ImagePart]:
    return chat_content(image_part(part.image_url) if isinstance(part, ImageContent) else part.text for part in parts)


def _join_text(parts: list[ContentPart] | list[ReasoningPart] | list[AgentPart]) -> str:
    return "\n".join(part.text for part in parts if not isinstance(part, ImageContent))
