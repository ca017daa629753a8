"""Writes the llguidance grammar for a request's structured output, or for the tool call that it requires."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import StructuredOutputs, Tool
from tokenbus_common.text.tool_formats.interface import ToolFormat

# A grammar travels to a worker with its sequence, and stays in that worker's cache. The largest `choice` fits.
MAX_GRAMMAR_CHARS = 2 << 20
# The spacing is fixed because a model at a high temperature may write optional whitespace for ever.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Where a grammar allows only one text, llguidance forces that text's usual tokens. To do so it expands and encodes
# the whole text at every step, with no limit, so that `minItems` over a `const` would stall a worker for minutes.
# Forcing is therefore kept only for a grammar that is short and cannot repeat any part of itself by a count or a
# reference. Without forcing the same texts are allowed, and the model chooses the tokens for them.
MAX_FORCING_GRAMMAR_CHARS = 16 << 10
_REPETITION = re.compile(r'\{[\d\s#]|"\$ref"|"min(Items|Length|Properties)"')
_SENTENCEPIECE_SPACE = "▁"  # A tokenizer may encode it as a space, so that the forced tokens would not match.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def structured_output_grammar(structured: StructuredOutputs) -> str:
    if structured.regex is not None:
        expression = f"/{regex_to_lark(structured.regex, '')}/"
    elif structured.choice:
        expression = " | ".join(map(_literal, structured.choice))
    elif structured.json_schema is not None:
        expression = _json_expression(structured.json_schema)
    else:
        expression = _json_expression({"type": "object"})
    return _join_rules([f"start: {expression}"])


def tool_call_grammar(
    tools: list[Tool], tool_format: ToolFormat, added_token_id: Callable[[str], int | None], *, parallel_calls: bool
) -> str:
    """A grammar for one call to any of the tools, or with `parallel_calls` for one or more."""
    fixed_text = functools.partial(_text_with_markers, tool_format=tool_format, added_token_id=added_token_id)
    calls = []
    argument_rules = []
    for index, tool in enumerate(tools):
        calls.append(f"{fixed_text(tool_format.header_for(tool.function.name))} tool{index}")
        schema = {**tool.function.parameters, "type": "object"}
        argument_rules.append(f"tool{index}: {_json_expression(schema)}")
    more_calls = f"({fixed_text(tool_format.separator)} call)*" if parallel_calls else ""
    start_rule = f"start: {fixed_text(tool_format.opening)} call {more_calls} {fixed_text(tool_format.closing)}"
    call_rule = "call: " + " | ".join(calls)
    return _join_rules([start_rule, call_rule, *argument_rules])


def _join_rules(rules: list[str]) -> str:
    grammar = "\n".join(rules)
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"the schemas make a grammar of {len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARS}")
    if len(grammar) > MAX_FORCING_GRAMMAR_CHARS or _REPETITION.search(grammar) or _SENTENCEPIECE_SPACE in grammar:
        return _NO_FORCING + grammar
    return grammar


def _text_with_markers(text: str, tool_format: ToolFormat, added_token_id: Callable[[str], int | None]) -> str:
    """An expression for exactly this text. A marker that is an added token must be generated as that token."""
    any_marker = "|".join(map(re.escape, tool_format.markers))
    terms = []
    for part in re.split(f"({any_marker})", text):
        token_id = added_token_id(part) if part in tool_format.markers else None
        if token_id is not None:
            terms.append(f"<[{token_id}]>")
        elif part:
            terms.append(_literal(part))
    return " ".join(terms)


def _json_expression(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS}, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


JSON_OBJECT_GRAMMAR = structured_output_grammar(StructuredOutputs(json_object=True))
