"""The body of /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from tokenbus_common.protocol.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    Function,
    Ignored,
    InferenceRequest,
    JsonObject,
    Schema,
)
from tokenbus_gateway.http.response import Json
from tokenbus_gateway.http.routes.openai.choices import IgnoredFields


class Part(Schema):
    type: Literal["input_text", "output_text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


Content = Annotated[
    list[Part],
    Field(fail_fast=True),
    BeforeValidator(
        lambda given: [{"type": "input_text", "text": given}] if isinstance(given, str) else given,
        json_schema_input_type=str | list[Part],
    ),
]


class Item(Schema):
    id: Ignored = None
    status: Ignored = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Ignored = None


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Item):
    """Earlier reasoning is left out of the prompt."""

    type: Literal["reasoning"]
    summary: Ignored = None
    content: Ignored = None


AnyItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None),
]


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


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ResponseBody(IgnoredFields):
    input: Annotated[
        list[AnyItem],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | list[AnyItem],
        ),
    ]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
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
    include: Annotated[
        list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], Field(fail_fast=True)
    ] = []
    stream: bool = False
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    def ask(self) -> InferenceRequest:
        """Raises ValidationError for what the chat or the sampling does not allow."""
        choice: Any = self.tool_choice
        form = self.text.format
        structures = {"text": None, "json_object": {"json_object": True}, "json_schema": {"json": form.json_schema}}
        chat = {
            "messages": self._messages(),
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            **self.model_dump(include={"parallel_tool_calls", "chat_template_kwargs"}),
        }
        sampling = {
            "max_tokens": self.max_output_tokens,
            "structured_outputs": structures[form.type],
            "logprobs": self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None),
            **self.model_dump(include={"temperature", "top_p", "seed", "watermark"}),
        }
        return InferenceRequest.model_validate({"model": self.model, "chat": chat, "sampling": sampling})

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            match item:
                case MessageItem():
                    messages.append({"role": item.role, "content": _text(item.content)})
                case CallOutputItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
                case CallItem():
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant"})
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    messages[-1].setdefault("tool_calls", []).append(call)
        return messages


def _text(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)
