"""What a tool-call format provides: it writes calls, reads them from a stream, and gives the grammar for them."""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tokenbus_common.text.grammars.builder import GrammarBuilder
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.stream import Parse, TextStream

TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""

    @property
    def json_arguments(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


class CallReader(ABC):
    """Finds the calls of one format in a reply."""

    # Whether an opener is ordinary text too. Then only the name of a real tool makes a call of what follows.
    is_bare = False
    # Whether a value's type has to come from the tool's schema.
    needs_parameter_types = False

    @property
    @abstractmethod
    def openers(self) -> tuple[str, ...]:
        """The texts at which `read_calls` is tried."""

    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]:
        """The format's fixed texts. The parser has to see the special tokens in them."""

    @abstractmethod
    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        """Reads from one of the openers to the end of its calls. If no call begins, what was read counts as text."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat(CallReader):
    """A format that can also be written and enforced. That is its usual form; more forms may be read."""

    opener: str
    hint: str = ""  # A template that renders no calls, but whose instructions hold this text, asks for this format.

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,)

    @abstractmethod
    def write_calls(self, calls: list[Call]) -> str: ...

    @abstractmethod
    def calls_grammar(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        """One call to any of the tools, or with `parallel` one or more."""

    @abstractmethod
    def text_or_calls_grammar(
        self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool, reserved: tuple[str, ...]
    ) -> str:
        """Free text, which is held to the calls' grammar once it opens a call. It has no token of a reserved marker."""


class MarkedFormat(ToolFormat):
    """A format whose calls begin with its opener."""

    @abstractmethod
    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str: ...

    def calls_grammar(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        return f"{builder.marker(self.opener)} {self.grammar_after_opener(builder, tools, parallel)}"

    def text_or_calls_grammar(
        self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool, reserved: tuple[str, ...]
    ) -> str:
        text = builder.free_text((self.opener, *reserved))
        text_and_opener = builder.free_text_through(self.opener, reserved)
        return f"({text} | {text_and_opener} {self.grammar_after_opener(builder, tools, parallel)})"
