"""Reads the calls of a format that only the tokenizer's `response_template` describes, with transformers' parser.

Such a template has no grammar, and gives a call only when it is whole.
"""

import json
from typing import Any

from tokenbus_common.protocol.records import DeclaredCalls
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.tool_formats.interface import CallReader


class DeclaredReader(CallReader):
    needs_parameter_types = True

    def __init__(self, declared: DeclaredCalls) -> None:
        self._declared = declared

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(self._declared.openers)

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self._declared.openers, *self._declared.closers, *self._declared.special_tokens)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        pieces = [(yield from stream.accept(*self.openers)) or ""]
        closer = yield from stream.copy_through(tuple(self._declared.closers), pieces.append)
        if closer is None and stream.was_cut:
            return
        for name, arguments in self._parse("".join(pieces) + (closer or ""), calls):
            calls.begin(name)
            calls.write(arguments)
            calls.end()

    def _parse(self, text: str, calls: CallCollector) -> list[tuple[str, str]]:
        """Each call's name, and its arguments as JSON."""
        from transformers.utils.chat_parsing import parse_response  # It takes a second, and few models need it.

        tools = [
            {"name": name, "parameters": {"properties": {key: {"type": types} for key, types in parameters.items()}}}
            for name, parameters in calls.tools.items()
        ]
        try:
            found: Any = parse_response(text, self._declared.response_template, prefix="", tools=tools)["tool_calls"]
            functions = [call.get("function", call) for call in (found if isinstance(found, list) else [found])]
            return [(_utf8(function["name"]), _json_text(function.get("arguments", {}))) for function in functions]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return []


def _json_text(arguments: Any) -> str:
    return _utf8(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))


def _utf8(text: str) -> str:
    """Raises for a lone surrogate, which a JSON escape can give and the bus cannot carry."""
    return text.encode().decode()
