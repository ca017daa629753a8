"""Writes the grammar of a whole reply: its reasoning, and then its text, its structured output or its tool calls."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.records import ReasoningMarkers
from tokenbus_common.protocol.request import StructuredOutputs
from tokenbus_common.text.grammars.builder import (
    FIXED_SPACING,
    SPACE,
    GrammarBuilder,
    client_grammar,
    literal,
    one_of,
    regex,
)
from tokenbus_common.text.grammars.schema_cleanup import clean_schema
from tokenbus_common.text.grammars.tokenizer import HiddenTokens
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.tool_formats.interface import ToolFormat
from tokenbus_tokenizer.chat.thinking import ThinkingState


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may be. With tools and no `requires_call`, it is a call, or else what it would be with no tools."""

    structured: StructuredOutputs | None = None
    tool_format: ToolFormat | None = None
    tools: list[ToolSchema] = field(default_factory=list)
    requires_call: bool = False
    parallel_calls: bool = True
    reasoning: ReasoningMarkers | None = None
    thinking: ThinkingState = "over"

    @property
    def allows_free_text(self) -> bool:
        return self.structured is None and not self.requires_call


def reply_grammar(shape: ReplyShape, hidden_tokens: HiddenTokens) -> str:
    if shape.structured and shape.structured.grammar is not None and not shape.requires_call:
        # Only `structured_outputs` can have one, so there is no reasoning or call to go around it.
        return client_grammar(shape.structured.grammar)
    builder = GrammarBuilder(hidden_tokens)
    answer = builder.rule(_answer(builder, shape))
    markers = shape.reasoning
    if markers is None or shape.thinking == "over":
        return builder.finish(answer)

    reasoning = f"{builder.free_text_through(markers.closer)} {builder.marker(markers.after_closer)}"
    if shape.allows_free_text:  # The model may also end its reply in the middle of its reasoning.
        reasoning_and_answer = one_of(f"{reasoning} {answer}", builder.free_text((markers.closer,)))
    else:
        reasoning_and_answer = f"{reasoning} {SPACE} {answer}"
    if shape.thinking == "begun":
        return builder.finish(reasoning_and_answer)
    return builder.finish(f"{builder.leading_marker(markers.opener)} {reasoning_and_answer} | {answer}")


def _answer(builder: GrammarBuilder, shape: ReplyShape) -> str:
    markers = shape.reasoning
    if shape.tool_format and shape.allows_free_text:
        reserved = (markers.opener, markers.closer) if markers else ()
        return shape.tool_format.text_or_calls_grammar(builder, shape.tools, shape.parallel_calls, reserved)
    alternatives = []
    if shape.tool_format:
        alternatives.append(shape.tool_format.calls_grammar(builder, shape.tools, shape.parallel_calls))
    if shape.structured and not shape.requires_call:
        before_answer = builder.marker(markers.before_answer) if markers else ""
        alternatives.append(f"{before_answer} {_structured_output(builder, shape.structured)}")
    return " | ".join(alternatives)


def _structured_output(builder: GrammarBuilder, structured: StructuredOutputs) -> str:
    if structured.regex is not None:
        return regex(structured.regex)
    if structured.choice:
        return one_of(*(literal(text) or '""' for text in structured.choice))
    schema = {"type": "object"} if structured.json_schema is None else structured.json_schema
    cleaned = clean_schema(schema, strict=structured.strict)
    return builder.json(schema if cleaned is False else cleaned, strict=structured.strict, spacing=FIXED_SPACING)


JSON_OBJECT_GRAMMAR = reply_grammar(ReplyShape(structured=StructuredOutputs(json_object=True)), HiddenTokens([]))
