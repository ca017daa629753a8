"""The messages and content blocks of a request, and their conversion to a chat's messages."""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import MAX_MESSAGE_PARTS, MAX_MESSAGES, ImagePart
from tokenbus_common.protocol.validation import Hint, Ignored, Schema, UnservedFields, at_most, ignore
from tokenbus_gateway.http.routes.content import FILE_ID_REFUSAL, chat_content
from tokenbus_gateway.images.parts import image_part

# Claude Code begins its system prompt with such a block. The block varies, and so would defeat the prefix cache.
BILLING_BLOCK_NAME = "x-anthropic-billing-header"


class Block(Schema):
    cache_control: Hint = None  # Every prefix is cached.


class TextBlock(Block):
    type: Literal["text"]
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None


class PlainTextSource(Schema):
    type: Literal["text"]
    media_type: Ignored = None
    data: str


class DocumentBlock(Block):
    type: Literal["document"]
    source: Annotated[PlainTextSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return _join([self.title, self.context, self.source.data])


class Base64Source(Schema):
    type: Literal["base64"]
    media_type: Ignored = None  # The file itself shows its format.
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Schema):
    type: Literal["url"]
    url: str


class ImageBlock(Block):
    unserved_fields: ClassVar[UnservedFields] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]

    @field_validator("source", mode="before")
    @classmethod
    def _refuse_file(cls, source: Any) -> Any:
        if isinstance(source, dict) and source.get("type") == "file":
            raise ValueError(FILE_ID_REFUSAL)
        return source


class ToolReferenceBlock(Block):
    """A tool that a client's tool search has found. Its definition is among the request's tools."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Ignored = None


class RedactedThinkingBlock(Block):
    """Reasoning that Anthropic has encrypted, which no model here can read."""

    type: Literal["redacted_thinking"]
    data: Ignored = None


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}
    caller: Ignored = None

    def to_call(self) -> Json:
        return {"id": self.id, "function": {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}}


def _or_text(blocks_type: Any) -> BeforeValidator:
    """Lets a string stand for a list of one text block."""

    def to_blocks(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(to_blocks, json_schema_input_type=str | blocks_type)


TextBlocks = list[Annotated[TextBlock, Field(discriminator="type")]]
SystemContent = Annotated[TextBlocks, Field(fail_fast=True), at_most(MAX_MESSAGE_PARTS), _or_text(TextBlocks)]
ResultBlock = TextBlock | DocumentBlock | ToolReferenceBlock | ImageBlock
ResultBlocks = list[Annotated[ResultBlock, Field(discriminator="type")]]


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ResultBlocks, Field(fail_fast=True), _or_text(ResultBlocks)] = []
    is_error: bool = False

    def to_chat_message(self) -> Json:
        pieces = _texts_and_images(self.content)
        if self.is_error:  # Chat templates have no field for a call that failed.
            first_text = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
            pieces.insert(0, f"Error: {first_text}")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": chat_content(pieces)}


UserBlock = TextBlock | DocumentBlock | ToolResultBlock | ImageBlock
UserBlocks = list[Annotated[UserBlock, Field(discriminator="type")]]
AssistantBlock = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock
AssistantBlocks = list[Annotated[AssistantBlock, Field(discriminator="type")]]


class SystemMessage(Schema):
    role: Literal["system"]
    content: SystemContent = []


class UserMessage(Schema):
    role: Literal["user"]
    content: Annotated[UserBlocks, Field(fail_fast=True), _or_text(UserBlocks)]


class AssistantMessage(Schema):
    role: Literal["assistant"]
    content: Annotated[AssistantBlocks, Field(fail_fast=True), _or_text(AssistantBlocks)]


def _check_num_blocks(messages: Any) -> Any:
    """Counts the blocks of all messages and of their tool results, before pydantic validates any of them."""
    if not isinstance(messages, list):
        return messages
    blocks = _blocks_within(messages)
    num_blocks = len(blocks)
    if num_blocks <= MAX_MESSAGE_PARTS:
        num_blocks += len(_blocks_within(blocks))
    if num_blocks > MAX_MESSAGE_PARTS:
        raise ValueError(f"it has {num_blocks} content blocks; the limit is {MAX_MESSAGE_PARTS}")
    return messages


def _blocks_within(entries: list[Any]) -> list[Any]:
    blocks = []
    for entry in entries:
        if isinstance(entry, dict) and isinstance(entry.get("content"), list):
            blocks += entry["content"]
    return blocks


Message = SystemMessage | UserMessage | AssistantMessage
Messages = Annotated[
    list[Annotated[Message, Field(discriminator="role")]],
    Field(min_length=1, fail_fast=True),
    # Of the validators that run before a field's own, the last runs first.
    BeforeValidator(_check_num_blocks),
    at_most(MAX_MESSAGES),
]


def to_chat_messages(system: list[TextBlock], messages: list[Message]) -> list[Json]:
    """In this API, consecutive messages of one role are one turn."""
    chat_messages = _system_turn([block for block in system if not _is_dropped_billing_block(block)])
    for role, turn in itertools.groupby(messages, key=lambda message: message.role):
        blocks: list[Any] = [block for message in turn for block in message.content]
        chat_messages += _TURN_BY_ROLE[role](blocks)
    return chat_messages


def _is_dropped_billing_block(block: TextBlock) -> bool:
    is_billing_block = block.text.startswith(f"{BILLING_BLOCK_NAME}:") and "\n" not in block.text
    return is_billing_block and ignore(BILLING_BLOCK_NAME)


def _system_turn(blocks: list[TextBlock]) -> list[Json]:
    text = _join(block.text for block in blocks)
    return [{"role": "system", "content": text}] if text else []


def _user_turn(blocks: list[UserBlock]) -> list[Json]:
    """The results come first, since a chat template expects them right after their calls."""
    results = [block.to_chat_message() for block in blocks if isinstance(block, ToolResultBlock)]
    pieces = _texts_and_images(block for block in blocks if not isinstance(block, ToolResultBlock))
    if results and not pieces:
        return results
    return [*results, {"role": "user", "content": chat_content(pieces)}]


def _assistant_turn(blocks: list[AssistantBlock]) -> list[Json]:
    message = {
        "role": "assistant",
        "content": _join(block.text for block in blocks if isinstance(block, TextBlock)),
        "reasoning_content": _join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
        "tool_calls": [block.to_call() for block in blocks if isinstance(block, ToolUseBlock)],
    }
    return [message]


_TURN_BY_ROLE: dict[str, Callable[[list[Any]], list[Json]]] = {
    "system": _system_turn,
    "user": _user_turn,
    "assistant": _assistant_turn,
}


def _texts_and_images(blocks: Iterable[ResultBlock]) -> list[str | ImagePart]:
    """Empty texts are left out."""
    pieces = (image_part(block.source.url) if isinstance(block, ImageBlock) else block.text for block in blocks)
    return [piece for piece in pieces if piece != ""]


def _join(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
