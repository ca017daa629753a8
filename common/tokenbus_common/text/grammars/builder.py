"""Collects the rules of one grammar, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tokenbus_common.errors import MAX_CAUSE_CHARS, RequestError
from tokenbus_common.text.grammars.patterns import may_match_control_char
from tokenbus_common.text.grammars.tokenizer import HiddenTokens
from tokenbus_common.text.grammars.tool_schema import ToolSchema

# A grammar travels to a worker with its sequence, and stays in that worker's cache. The largest `choice` fits.
MAX_GRAMMAR_CHARS = 2 << 20
# JSON has no free whitespace, because a model at a high temperature may write it for ever.
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Some models were trained on calls in compact JSON.
OPTIONAL_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_PATTERN = re.compile(r'"pattern(?:": |Properties": \{)("(?:[^"\\]|\\.)*")')  # in a schema's JSON text

ANY_TEXT = "/(?s:.*)/"
COMMA = "/, ?/"
COLON = "/: ?/"
SPACE = r"/[ \n][ \n]?/?"

# Where a grammar allows only one text, llguidance forces that text's usual tokens. To do so it expands and encodes
# the whole text at every step, with no limit, so that `minItems` over a `const` would stall a worker for minutes.
# Forcing is therefore kept only for a grammar that is short and cannot repeat any part of itself by a count or a
# reference. Without forcing the same texts are allowed, and the model chooses the tokens for them.
MAX_FORCING_GRAMMAR_CHARS = 16 << 10
_REPETITION = re.compile(r'\{[\d\s#]|"\$ref"|"min(Items|Length|Properties)"')
_SENTENCEPIECE_SPACE = "▁"  # A tokenizer may encode it as a space, so that the forced tokens would not match.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str, ascii_classes: str = "") -> str:
    """`ascii_classes` has the letters of those among `\\d`, `\\w` and `\\s` that match only ASCII."""
    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def one_of(*expressions: str) -> str:
    return "(" + " | ".join(expressions) + ")"


def client_grammar(text: str) -> str:
    """A whole grammar that a client has written, in GBNF or in Lark."""
    try:
        lark = any_to_lark(text)
    except MemoryError:
        raise
    except Exception as error:  # The converter raises plain Exceptions.
        cause = str(error)[:MAX_CAUSE_CHARS]
        raise RequestError(f"the grammar has no Lark rule `start`, and is not valid GBNF: {cause}") from None
    # Its rules may repeat each other. The option comes last, where it overrides any that the client has set.
    return f"{lark}\n{_NO_FORCING}"


def _escape_options(schema: dict[str, Any]) -> dict[str, Any]:
    """By default llguidance lets a model begin `\\u00e9`, and then forces it to write a control character.

    It can allow every such escape only in a string with no pattern. Beside a pattern the model must write the `é`.
    """
    patterns = map(json.loads, _PATTERN.findall(json.dumps(schema)))
    if any(map(may_match_control_char, patterns)):
        return {"json_allowed_escapes": 'nrbtf"\\'}
    return {"json_allow_general_unicode_escapes": True}


class GrammarBuilder:
    """The methods return expressions, which can be joined with spaces into larger ones.

    A marker is fixed text of the model's own, such as `<tool_call>`. Where the vocabulary has a token for it, the
    grammar asks for that token. A reply is parsed as text, so free text ends at a marker that is spelled out too.
    """

    def __init__(self, hidden_tokens: HiddenTokens) -> None:
        self.may_repeat = False  # Set by a caller whose rules repeat each other.
        self._hidden_tokens = hidden_tokens
        self._names: dict[str, str] = {}  # by definition, so that equal rules are shared
        self._lines: list[str] = []
        self._num_names = 0
        self._num_chars = 0

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, head: str, expression: str) -> None:
        line = f"{head}: {expression}"
        self._lines.append(line)
        self._num_chars += len(line)
        if self._num_chars > MAX_GRAMMAR_CHARS:
            raise RequestError(f"the schemas make a grammar of over {MAX_GRAMMAR_CHARS} characters, which is the limit")

    def rule(self, expression: str, option: str = "") -> str:
        if option + expression not in self._names:
            name = self.new_name()
            self._names[option + expression] = name
            self.define(name + option, expression)
        return self._names[option + expression]

    def tool_rule(self, tool: ToolSchema, expression: Callable[[], str]) -> str:
        """The rule for a tool's arguments. Tools with one schema share it, as all do once they are loosened."""
        key = f"tool {tool.strict} {json.dumps(tool.parameters)}"
        if key not in self._names:
            self._names[key] = self.rule(expression())
        return self._names[key]

    def terminal(self, expression: str) -> str:
        """One lexeme. The expression may hold literals and regular expressions, also with `&` and `~`."""
        key = f"terminal {expression}"
        if key not in self._names:
            self._names[key] = self.new_name().upper()
            self.define(self._names[key], expression)
        return self._names[key]

    def json(self, schema: dict[str, Any], *, strict: bool, spacing: dict[str, Any] = OPTIONAL_SPACING) -> str:
        options = {**spacing, **_escape_options(schema), "lenient": not strict}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False))

    def marker(self, text: str) -> str:
        parts = self._hidden_tokens.split(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in parts)

    def leading_marker(self, text: str) -> str:
        """A marker that is told from free text, which may begin at the same place."""
        spelled = self.rule(rf"/[ \n]?[ \n]?/ {literal(text)}", "[lazy]")
        if not self._hidden_tokens.ids_in(text):
            return spelled
        return self.rule(f"{spelled} | {SPACE} {self.marker(text)}")

    def free_text(self, reserved: tuple[str, ...]) -> str:
        """Any text, and any special token but those in the reserved markers."""
        return self.rule(f"{self._text_through_tokens(reserved, with_special=True)} {self._text()}?")

    def free_text_through(self, marker: str, reserved: tuple[str, ...] = (), *, with_special: bool = True) -> str:
        """Any text up to the first copy of the marker, and that marker."""
        endings = [self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")]
        if self._hidden_tokens.ids_in(marker):
            endings.append(f"{self._text()}? {self.marker(marker)}")
        return self.rule(f"{self._text_through_tokens((marker, *reserved), with_special)} {one_of(*endings)}")

    def text_through(self, text_lexeme: str, marker: str, padding: str = "") -> str:
        """Text that the lexeme matches and that does not hold the marker, then the padding, and then the marker."""
        text = f"({text_lexeme} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})) {literal(padding)}"
        if self._hidden_tokens.ids_in(marker):
            return f"{self.terminal(text)} {self.marker(marker)}"
        # The lexer is greedy and never goes back, so the text would take the start of a separate marker.
        return self.terminal(f"{text} {literal(marker)}")

    def finish(self, start: str) -> str:
        self.define("start", start)
        grammar = "\n".join(self._lines)
        may_repeat = self.may_repeat or _REPETITION.search(grammar)
        if may_repeat or len(grammar) > MAX_FORCING_GRAMMAR_CHARS or _SENTENCEPIECE_SPACE in grammar:
            return _NO_FORCING + grammar
        return grammar

    def _text(self) -> str:
        return self.terminal("/(?s:.+)/")

    def _text_through_tokens(self, reserved: tuple[str, ...], with_special: bool) -> str:
        """Runs of text that each end with a hidden token, which no regular expression matches."""
        ranges = self._hidden_tokens.ranges_outside(reserved, with_special)
        return f"({self._text()}? {self.rule(f'<[{ranges}]>')})*" if ranges else ""
