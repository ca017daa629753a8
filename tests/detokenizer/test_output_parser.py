import random

import pytest

from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_detokenizer.output_parser import OutputParser

TRICKY = r'{"text": "a } \" \\", "inner": {"b": [1]}}'


def split(text, **reading):
    """Whole, by single characters and in random cuts, which must all agree."""
    results, rng = [], random.Random(0)
    for sizes in ([len(text)], [1], [1, 2, 3, 7], [2, 5]):
        splitter, rest, parts = OutputParser(ParserConfig(tool_names=["add", "add_more"], **reading)), text, []
        while rest:
            size = rng.choice(sizes)
            parts.append(splitter.add(rest[:size], last=size >= len(rest)))
            rest = rest[size:]
        calls = [call for part in parts for call in part.calls]
        whole = [
            (head.name, "".join(each.arguments for each in calls if each.index == head.index))
            for head in calls
            if head.name
        ]
        results.append(("".join(part.reasoning for part in parts), "".join(part.text for part in parts), whole))
    assert results == results[:1] * 4
    return results[0]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_each_format_reads_what_it_writes(name):
    form, calls = TOOL_FORMATS[name], [("add_more", TRICKY), ("add", "{}")]
    middle = form.separator.join(form.head.replace("NAME", tool) + arguments for tool, arguments in calls)
    text = form.opening + middle + form.closing
    assert split(text, tool_format=name) == ("", "", calls)
    assert split(text, tool_format=name, parallel_calls=False) == ("", "", calls[:1])


@pytest.mark.parametrize(
    ("name", "text", "answer", "calls"),
    [
        ("hermes", 'Sure.\n<tool_call>{"name":"add","arguments":{}}</tool_call>\nDone', "Sure.Done", [("add", "{}")]),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}', None, []),
        ("hermes", "a < b, and <tool_c", None, []),
        ("hermes", '<tool_call>\n{"name": "add", "arguments": {"a": "cut', "", [("add", '{"a": "cut')]),
        ("llama3", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", [("add", '{"a": 1}')]),
        ("llama3", '{"name": "Ada", "age": 36}', None, []),
        ("mistral", '[TOOL_CALLS] [{"name": "add", "arguments": {}, "id": "abc123def"}]', "", [("add", "{}")]),
        ("mistral", "[TOOL_CALLS]add[ARGS]{}[TOOL_CALLS]add_more[ARGS]{}", "", [("add", "{}"), ("add_more", "{}")]),
    ],
)
def test_what_models_write(name, text, answer, calls):
    assert split(text, tool_format=name) == ("", text if answer is None else answer, calls)


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "answer"),
    [
        ("possible", "<think>\nIs 1 < 2?\n</think>\n\nYes.", "Is 1 < 2?", "Yes."),
        ("possible", "Write <think> like so.", "", "Write <think> like so."),
        ("possible", "<think>\n\n</think>\n\nNo.", "", "No."),
        ("begun", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("begun", "Hm, cut off </th", "Hm, cut off </th", ""),
    ],
)
def test_reasoning_is_kept_apart(state, text, reasoning, answer):
    assert split(text, reasoning=state) == (reasoning, answer, [])


def test_a_call_in_the_reasoning_is_no_call():
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    assert split(f"<think>{call}</think>{call}", reasoning="possible", tool_format="hermes") == (
        call,
        "",
        [("add", "{}")],
    )
