"""Writing a request's grammar, and compiling it here first, to refuse one that is broken or slow."""

import functools
import json
import re
import time
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import StructuredOutputs, Tool
from tokenbus_common.text.grammar import CACHED_GRAMMARS, GrammarCompiler
from tokenbus_common.text.tool_formats.interface import ToolFormat

MAX_SECONDS = 0.2  # of processor time to compile a grammar, which a worker spends again between two steps
# Fixed spacing: with free whitespace, a hot model may never leave it.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _styled(schema: dict[str, Any]) -> str:
    return json.dumps({**schema, "x-guidance": JSON_STYLE})


def structure_grammar(structure: StructuredOutputs) -> str:
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice:
        return "start: " + " | ".join(map(_literal, structure.choice))
    return "start: %json " + _styled({"type": "object"} if structure.json_schema is None else structure.json_schema)


def call_grammar(tools: list[Tool], several: bool, form: ToolFormat, added_token: Callable[[str], int | None]) -> str:
    def spelled(text: str) -> str:
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, form.markers))})", text))
        ids = [(part, added_token(part) if part in form.markers else None) for part in parts]
        return " ".join(_literal(part) if token is None else f"<[{token}]>" for part, token in ids)

    further = f"({spelled(form.separator)} call)*" if several else ""
    rules = [
        f"start: {spelled(form.opening)} call {further} {spelled(form.closing)}",
        "call: "
        + " | ".join(
            f"{spelled(form.head.replace('NAME', tool.function.name))} tool{index}" for index, tool in enumerate(tools)
        ),
        *(
            f"tool{index}: %json {_styled({**tool.function.parameters, 'type': 'object'})}"
            for index, tool in enumerate(tools)
        ),
    ]
    return "\n".join(rules)


@functools.lru_cache(CACHED_GRAMMARS)  # of those that have passed
def validate_grammar(grammar: str, matchers: GrammarCompiler) -> None:
    began = time.thread_time()
    matcher = matchers.compile(grammar)
    if matcher.is_error():
        raise RequestError(f"the schema or grammar cannot be used: {matcher.get_error()[:500]}")
    if (seconds := time.thread_time() - began) > MAX_SECONDS:
        raise RequestError(f"the schema or grammar takes {seconds:.2f} s to compile; the limit is {MAX_SECONDS} s")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
