"""From a chat to a prompt, by the model's template, and what to look for in its reply."""

import json
from contextlib import suppress
from typing import Any

import jinja2

from tokenbus_common.errors import FatalError, RequestError
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.protocol.request import Chat, ChatMessage, NamedTool, Tool
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_tokenizer.encoder import Encoder

Json = dict[str, Any]
# Arguments of apply_chat_template itself, which a request must not reach: one of them is a program.
RESERVED = {"conversation", "conversations", "messages", "tools", "chat_template", "tokenize", "self"}


class Template:
    def __init__(self, encoder: Encoder, model: ModelInfo) -> None:
        self._tokenizer, own = encoder.tokenizer, encoder.tokenizer.chat_template
        self._source: str = model.chat_template or (own.get("default", "") if isinstance(own, dict) else own or "")
        named = own.get("tool_use") if isinstance(own, dict) and not model.chat_template else None
        self._tool_source: str = named or self._source
        self._knows_tools = "tools" in self._tool_source
        shown = (name for name, form in TOOL_FORMATS.items() if form.sign in self._tool_source)
        self.tool_format = model.tool_call_format or next(shown, "hermes")
        if model.chat_template:
            try:
                self.render(Chat(messages=[ChatMessage(role="user", content="Hello")]))
            except RequestError as error:
                raise FatalError(f"--chat-template: {error}") from None

    def render(self, chat: Chat) -> str:
        if not self._source:
            raise RequestError("this model has no chat template; send a prompt, or start with --chat-template")
        if reserved := RESERVED & set(chat.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}")
        messages = [_as_templates_expect(message) for message in chat.messages]
        tools: list[Any] = [tool.model_dump(exclude_none=True) for tool in chat.tools if chat.tool_choice != "none"]
        if not self._knows_tools:
            messages, tools = self._spell_tools_out(messages, tools), []
        options = {"add_generation_prompt": True, **chat.chat_template_kwargs}
        source = self._tool_source if tools else self._source
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools or None, chat_template=source, tokenize=False, **options
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the chat template refuses these messages: {error}") from None

    def reading(self, chat: Chat, prompt: str, constrained: bool, salt: int) -> ParserConfig:
        """A grammar rules from the first token on, which leaves no room for reasoning, and its spaces must stay."""
        thinks = "</think>" in self._source and not constrained
        reasoning = "off" if not thinks else "begun" if prompt.rstrip().endswith("<think>") else "possible"
        tools = [tool.function.name for tool in chat.tools if chat.tool_choice != "none"]
        if not tools:
            return ParserConfig(reasoning=reasoning, strip_prefix_space=not constrained)
        return ParserConfig(
            reasoning=reasoning,
            tool_format=self.tool_format,
            tool_names=tools,
            parallel_calls=several_calls(chat),
            call_salt=salt,
            strip_prefix_space=not constrained,
        )

    def _spell_tools_out(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """For a template that knows no tools: they, their calls and their results all become plain text."""
        for message in messages:
            if calls := [call["function"] for call in message.pop("tool_calls", [])]:
                message["content"] += self._written([(call["name"], json.dumps(call["arguments"])) for call in calls])
            if message["role"] == "tool":
                message.update(role="user", content=f"<tool_response>\n{message['content']}\n</tool_response>")
        if tools:
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            example = self._written([("the tool's name", "{its arguments}")])
            guide = f"You can call these tools:\n{listing}\n\nTo call one, reply with:\n{example}\n\n"
            messages[0]["content"] = guide + messages[0]["content"]  # not every template takes a system message
        return messages

    def _written(self, calls: list[tuple[str, str]]) -> str:
        form = TOOL_FORMATS[self.tool_format]
        middle = form.separator.join(form.head.replace("NAME", name) + arguments for name, arguments in calls)
        return form.opening + middle + form.closing


def forced_tools(chat: Chat) -> list[Tool]:
    """The tools of which the reply must call one."""
    choice = chat.tool_choice
    if choice in ("auto", "none"):
        return []
    tools = [tool for tool in chat.tools if isinstance(choice, str) or tool.function.name == choice.function.name]
    if not tools:
        raise RequestError("tool_choice asks for a tool that is not among the tools")
    return tools


def several_calls(chat: Chat) -> bool:
    return chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)


def _as_templates_expect(message: ChatMessage) -> Json:
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"} if not message.tool_calls else None)
    if not isinstance(message.content, str):
        fields["content"] = "\n".join(part.text for part in message.content)
    for call in fields.get("tool_calls", []):
        with suppress(ValueError, RecursionError):  # a call that was cut off stays text
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {**fields, "role": "system" if message.role == "developer" else message.role}
