"""Runs one Jinja chat template, as transformers does."""

from datetime import datetime
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from tokenbus_common.errors import MAX_CAUSE_CHARS, RequestError
from tokenbus_common.json_types import Json


class Renderer:
    def __init__(self, tokenizer: Any, template: str, needs_parts: bool = False) -> None:
        """With `needs_parts`, the template shows a message's text only as a list of parts."""
        self._needs_parts = needs_parts
        self.tokenizer = tokenizer
        self._template = template

    def render(self, messages: list[Json], tools: list[Json], now: datetime, kwargs: Json) -> str:
        """`now` is the time that the template's `strftime_now` formats."""
        kwargs = {"add_generation_prompt": True, **kwargs}
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        try:
            # transformers lets no function through the kwargs, so the clock is set on its cached, compiled template.
            _compile_jinja_template(self._template).globals["strftime_now"] = now.strftime
            prompt = self.tokenizer.apply_chat_template(
                messages, tools or None, chat_template=self._template, tokenize=False, **kwargs
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise RequestError(f"the chat template refuses these messages: {str(error)[:MAX_CAUSE_CHARS]}") from None
        return str(prompt)


def _with_parts(message: Json) -> Json:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
