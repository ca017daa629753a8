"""Renders a chat into a prompt with the model's chat template, and says how the reply is to be parsed."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from tokenbus_common.errors import FatalError, RequestError
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.protocol.request import Chat, ChatMessage
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_tokenizer.encoder import Encoder
from tokenbus_tokenizer.tools import allows_parallel_calls, enabled_tools, write_tools_as_text

Json = dict[str, Any]
DEFAULT_TOOL_FORMAT = "hermes"
# A request must not set the arguments of apply_chat_template itself. One of them, the template, is a program.
# Nor may it replace the clock, on which every attempt at a request must agree.
RESERVED_KWARGS = {
    "conversation",
    "conversations",
    "messages",
    "tools",
    "chat_template",
    "tokenize",
    "self",
    "strftime_now",
}


class ChatTemplate:
    """The model's template, or the one from --chat-template. A model may have a second one for chats with tools."""

    def __init__(self, encoder: Encoder, model: ModelInfo) -> None:
        self._tokenizer = encoder.tokenizer
        templates = model.chat_template or encoder.tokenizer.chat_template or ""
        if isinstance(templates, str):
            templates = {"default": templates}
        self._default_template: str = templates.get("default", "")
        self._tool_template: str = templates.get("tool_use") or self._default_template
        self._supports_tools = "tools" in self._tool_template
        self._format_name = model.tool_call_format or _detect_tool_format(self._tool_template)
        self.tool_format = TOOL_FORMATS[self._format_name]
        # Compiling is slow, and must not count against the first request's limit on processor time.
        for template in (self._default_template, self._tool_template):
            with suppress(jinja2.TemplateError):  # `render` reports the error to each chat.
                _compile_jinja_template(template)
        if model.chat_template:
            try:
                self.render(Chat(messages=[ChatMessage(role="user", content="Hello")]), datetime.now())
            except RequestError as error:
                raise FatalError(f"--chat-template: {error}") from None

    def render(self, chat: Chat, now: datetime) -> str:
        """`now` is the time that the template's `strftime_now` formats."""
        template = self._template_for(chat)
        if not template:
            raise RequestError("this model has no chat template; send a prompt, or start with --chat-template")
        if reserved := RESERVED_KWARGS & set(chat.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}")
        messages = [_to_template_message(message) for message in chat.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in enabled_tools(chat)]
        if not self._supports_tools:
            write_tools_as_text(messages, tools, self.tool_format)
            tools = []
        kwargs = {"add_generation_prompt": True, **chat.chat_template_kwargs}
        try:
            # transformers lets no function through the kwargs, so the clock is set on its cached, compiled template.
            _compile_jinja_template(template).globals["strftime_now"] = now.strftime
            prompt = self._tokenizer.apply_chat_template(
                messages, tools or None, chat_template=template, tokenize=False, **kwargs
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        return str(prompt)

    def parser_config(self, chat: Chat, prompt: str, *, has_grammar: bool, call_salt: int) -> ParserConfig:
        """How the detokenizer is to parse the reply to `prompt`, which is the rendered `chat`."""
        # A grammar applies from the first token on. So the reply has no reasoning, and a leading space belongs to it.
        reasoning = "off" if has_grammar else self._reasoning_state(chat, prompt)
        tool_names = [tool.function.name for tool in enabled_tools(chat)]
        if not tool_names:
            return ParserConfig(reasoning=reasoning, strip_prefix_space=not has_grammar)
        return ParserConfig(
            reasoning=reasoning,
            strip_prefix_space=not has_grammar,
            tool_format=self._format_name,
            tool_names=tool_names,
            parallel_calls=allows_parallel_calls(chat),
            call_salt=call_salt,
        )

    def _template_for(self, chat: Chat) -> str:
        return self._tool_template if self._supports_tools and enabled_tools(chat) else self._default_template

    def _reasoning_state(self, chat: Chat, prompt: str) -> Literal["off", "possible", "begun"]:
        if "</think>" not in self._template_for(chat):
            return "off"
        return "begun" if prompt.rstrip().endswith("<think>") else "possible"


def _detect_tool_format(template: str) -> str:
    for name, tool_format in TOOL_FORMATS.items():
        if tool_format.template_hint in template:
            return name
    return DEFAULT_TOOL_FORMAT


def _to_template_message(message: ChatMessage) -> Json:
    """Templates expect the content as one string, a call's arguments as an object, and no `developer` role."""
    fields = message.model_dump(exclude_none=True)
    if message.role == "developer":
        fields["role"] = "system"
    if not isinstance(message.content, str):
        fields["content"] = "\n".join(part.text for part in message.content)
    if not message.tool_calls:
        del fields["tool_calls"]
    for call in fields.get("tool_calls", []):
        with suppress(ValueError, RecursionError):  # Arguments that were cut off stay a string.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return fields
