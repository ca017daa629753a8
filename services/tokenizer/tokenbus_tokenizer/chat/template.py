"""Renders a chat into a prompt with the model's chat template."""

from dataclasses import dataclass
from datetime import datetime

from tokenbus_common.errors import FatalError, RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.logs import log
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import Chat, ChatMessage
from tokenbus_tokenizer.chat.history import adapt_history
from tokenbus_tokenizer.chat.probe import QUESTION, USER, Probe
from tokenbus_tokenizer.chat.renderer import Renderer
from tokenbus_tokenizer.chat.thinking import thinking_switch
from tokenbus_tokenizer.chat.tools import show_tools, shown_tools, with_answer_format
from tokenbus_tokenizer.chat.traits import TemplateTraits
from tokenbus_tokenizer.encoder import Encoder
from tokenbus_tokenizer.images.tags import add_markers, with_tags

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
BYTE_ORDER_MARK = "\ufeff"  # transformers keeps it when it reads a template's file, and it would begin every prompt


@dataclass(frozen=True)
class _Template:
    renderer: Renderer
    traits: TemplateTraits
    takes_image_parts: bool


def continued_text(chat: Chat) -> str | None:
    """The text of the final message, if the reply is to continue it."""
    is_continued = chat.continue_final_message or chat.chat_template_kwargs.get("continue_final_message")
    return chat.messages[-1].text if is_continued else None


class ChatTemplate:
    """The model's template, or the one from --chat-template. A model may have a second one for chats with tools."""

    def __init__(self, encoder: Encoder, model: ModelInfo, image_marker: str = "") -> None:
        """`image_marker` is what the model's prompts have for an image."""
        self._image_marker = image_marker
        sources = model.chat_template or encoder.chat_template or ""
        if isinstance(sources, str):
            sources = {"default": sources}
        self._templates: dict[str, _Template] = {}
        for name in ("default", "tool_use"):
            if sources.get(name):
                self._templates[name] = self._examine(encoder, sources[name].removeprefix(BYTE_ORDER_MARK), model)
        if model.chat_template:
            try:
                self.render(Chat(messages=[ChatMessage(role="user", content="Hello")]), datetime.now())
            except RequestError as error:
                raise FatalError(f"--chat-template: {error}") from None

    def _examine(self, encoder: Encoder, source: str, model: ModelInfo) -> _Template:
        renderer = Renderer(encoder.tokenizer, source)
        if QUESTION not in Probe(renderer).render([USER]):
            with_parts = Renderer(encoder.tokenizer, source, needs_parts=True)
            renderer = with_parts if QUESTION in Probe(with_parts).render([USER]) else renderer
        probe = Probe(renderer)
        with_image = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        takes_image_parts = bool(self._image_marker) and probe.shows(
            [with_image], self._image_marker, QUESTION, tools=[]
        )
        return _Template(renderer, TemplateTraits.find(probe, model.tool_call_format), takes_image_parts)

    def log_traits(self) -> None:
        template = self._templates.get("tool_use") or self._templates.get("default")
        if template is None:
            return
        calls = template.traits.calls
        markers = template.traits.thinking.markers
        if calls.format is None:
            log.warning("no tool-call format reads this chat template's calls, so tools are refused", call=calls.sample)
            return
        log.info(
            "read the chat template",
            tool_call_format=calls.format if isinstance(calls.format, str) else "declared",
            found_by=calls.source,
            reasoning=markers.opener if markers else None,
        )

    def traits_for(self, chat: Chat) -> TemplateTraits:
        return self._template_for(chat).traits

    def render(self, chat: Chat, now: datetime, *, answers_at_once: bool = False) -> str:
        """With `answers_at_once`, a grammar rules the reply from its first token, so it has no room to reason."""
        template = self._template_for(chat)
        thinking = template.traits.thinking
        if reserved := RESERVED_KWARGS & set(chat.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}")
        continued = continued_text(chat) or ""
        if thinking.markers and continued.lstrip().startswith(thinking.markers.opener) and len(chat.messages) > 1:
            return self._continue_reasoning(chat, now, thinking.markers.opener)
        has_images = bool(self._image_marker and chat.image_parts)
        chat_messages = with_answer_format(chat)
        if has_images:
            chat_messages = list(map(with_tags, chat_messages))
        messages = adapt_history(chat_messages, template.traits)
        tools = show_tools(messages, shown_tools(chat), template.traits)
        if has_images:
            for message in messages:
                add_markers(message, self._image_marker, template.takes_image_parts)

        kwargs: Json = thinking.template_kwargs(chat.reasoning_effort) if chat.reasoning_effort else {}
        kwargs["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
        kwargs["continue_final_message"] = chat.continue_final_message
        kwargs |= chat.chat_template_kwargs
        prompt = template.renderer.render(messages, tools, now, kwargs)

        if not kwargs["add_generation_prompt"] or not thinking.markers:
            return prompt
        if chat.reasoning_effort == "none" or (answers_at_once and thinking.state(prompt, None) == "begun"):
            prompt += thinking.text_that_ends_it(prompt)
        return prompt + thinking.markers.before_answer if answers_at_once else prompt

    def _continue_reasoning(self, chat: Chat, now: datetime, opener: str) -> str:
        """The final message follows the generation prompt, since a template would cut or repeat its reasoning block."""
        flags = {"continue_final_message": False, "add_generation_prompt": True}
        earlier = {
            "messages": chat.messages[:-1],
            "reasoning_effort": None if chat.reasoning_effort == "none" else chat.reasoning_effort,
            "chat_template_kwargs": chat.chat_template_kwargs | thinking_switch(True) | flags,
        }
        prompt = self.render(chat.model_copy(update=earlier | flags), now)
        if prompt.rstrip().endswith(opener):
            prompt = prompt.rstrip().removesuffix(opener)
        return prompt + chat.messages[-1].text.lstrip()

    def _template_for(self, chat: Chat) -> _Template:
        name = "tool_use" if shown_tools(chat) and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError("this model has no chat template; send a prompt, or start with --chat-template")
        return self._templates[name]
