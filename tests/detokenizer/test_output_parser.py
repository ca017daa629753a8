import random

import pytest

from tests.detokenizer.parsing import TOOL_NAMES, Parsed, parse_chunks
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.text.tool_formats import TOOL_FORMATS

TRICKY_ARGUMENTS = r'{"text": "a } \" \\", "inner": {"b": [1]}}'


def random_chunks(text, sizes):
    rng = random.Random(0)
    chunks = []
    while text:
        size = rng.choice(sizes)
        chunks.append(text[:size])
        text = text[size:]
    return chunks


def parse(text, **fields):
    """Parses the text whole, by single characters and in random chunks. All of them must agree."""
    config = ParserConfig(tool_names=TOOL_NAMES, **fields)
    parsed = parse_chunks([text], config)
    for sizes in ([1], [1, 2, 3, 7], [2, 5]):
        assert parse_chunks(random_chunks(text, sizes), config) == parsed
    return parsed


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_every_format_parses_the_calls_that_it_writes(tool_format):
    calls = [("add_more", TRICKY_ARGUMENTS), ("add", "{}")]
    text = TOOL_FORMATS[tool_format].write_calls(calls)
    assert parse(text, tool_format=tool_format) == Parsed(calls=calls)
    assert parse(text, tool_format=tool_format, parallel_calls=False) == Parsed(calls=calls[:1])


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        ("hermes", 'Sure.\n<tool_call>{"name":"add","arguments":{}}</tool_call>\nDone', "Sure.Done", [("add", "{}")]),
        ("hermes", '<tool_call>\n{"name": "add", "arguments": {"a": "cut', "", [("add", '{"a": "cut')]),
        ("llama3", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", [("add", '{"a": 1}')]),
        ("mistral", '[TOOL_CALLS] [{"name": "add", "arguments": {}, "id": "abc123def"}]', "", [("add", "{}")]),
        ("mistral", "[TOOL_CALLS]add[ARGS]{}[TOOL_CALLS]add_more[ARGS]{}", "", [("add", "{}"), ("add_more", "{}")]),
    ],
)
def test_the_variants_that_models_write_are_parsed(tool_format, text, content, calls):
    assert parse(text, tool_format=tool_format) == Parsed(content=content, calls=calls)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}'),
        ("hermes", "a < b, and <tool_c"),
        ("llama3", '{"name": "Ada", "age": 36}'),
    ],
)
def test_text_that_only_resembles_a_call_stays_content(tool_format, text):
    assert parse(text, tool_format=tool_format) == Parsed(content=text)


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content"),
    [
        ("possible", "<think>\nIs 1 < 2?\n</think>\n\nYes.", "Is 1 < 2?", "Yes."),
        ("possible", "Write <think> like so.", "", "Write <think> like so."),
        ("possible", "<think>\n\n</think>\n\nNo.", "", "No."),
        ("begun", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("begun", "Hm, cut off </th", "Hm, cut off </th", ""),
    ],
)
def test_reasoning_is_kept_apart_from_the_content(state, text, reasoning, content):
    assert parse(text, reasoning=state) == Parsed(reasoning=reasoning, content=content)


def test_a_call_inside_the_reasoning_stays_reasoning():
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    parsed = parse(f"<think>{call}</think>{call}", reasoning="possible", tool_format="hermes")
    assert parsed == Parsed(reasoning=call, calls=[("add", "{}")])
