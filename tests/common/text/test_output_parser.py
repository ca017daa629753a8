from typing import get_args

import pytest

from tests.common.text.parsing import THINK, TOOLS, Parsed, parse
from tokenbus_common.protocol.records import DeclaredCalls, ParserConfig
from tokenbus_common.settings import ToolFormatName
from tokenbus_common.text.output_parser import OutputParser
from tokenbus_common.text.reasoning import REASONING_MARKERS
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.text.tool_formats.interface import Call

ADD_ONE = [("add", {"a": 1})]
HERMES_CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def test_the_flag_offers_every_format():
    assert list(get_args(ToolFormatName)) == list(TOOL_FORMATS)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_without_parallel_calls_only_the_first_call_comes_back(tool_format):
    text = TOOL_FORMATS[tool_format].write_calls([Call("add", {"a": 1}, "a1b2c3d4e"), Call("add_more", {}, "b" * 9)])
    assert parse(text, tool_format=tool_format).loaded_calls == [*ADD_ONE, ("add_more", {})]
    assert parse(text, tool_format=tool_format, parallel_calls=False).loaded_calls == ADD_ONE


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "add", "arguments": "{\\n  \\"a\\": 1\\n}"}\n</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>'),
        ("hermes", '<tool_call>{"type": "function", "name": "add", "parameters": {"a": 1}}'),
        ("qwen3_xml", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3_xml", "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"),
        ("glm45", "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        ("glm47", "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
        ("gemma4", "<|tool_call>call:add{a:1}<tool_call|>"),
        ("lfm2", "<|tool_call_start|>[add(a = 1,)]<|tool_call_end|>"),
        ("pythonic", "[add(a=1)]"),
        ("llama3", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}'),
        ("llama3", '{"type": "function", "name": "add", "parameters": {"a": 1}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}, "id": "abc123def"}]'),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a": 1}'),
        ("mistral_args", '[TOOL_CALLS]add[CALL_ID]abc123def[ARGS]{"a": 1}'),
        ("deepseek_v31", '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>'),
        ("harmony", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'),
    ],
)
def test_the_forms_that_models_write_are_read(tool_format, text):
    parsed = parse(text, tool_format=tool_format)
    assert parsed.loaded_calls == ADD_ONE
    assert not parsed.content


def test_text_around_a_call_is_content():
    parsed = parse(f"Sure.\n{HERMES_CALL}\nDone", tool_format="hermes")
    assert parsed == Parsed(content="Sure.Done", calls=[("add", '{"a": 1}')])


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        (["string"], "007", "007"),
        (["string"], "true", "true"),
        (["string"], '{"a": 1}', '{"a": 1}'),
        (["string"], "  two\n  lines\n", "  two\n  lines\n"),
        (["null", "string"], "None", None),
        (["null", "string"], "12", "12"),
        (["boolean"], "True", True),
        (["number"], "1.5e3", 1500),
        (["array"], "['a', None]", ["a", None]),
        (["object"], '{"a": "</parameter>"}', {"a": "</parameter>"}),
        (["integer"], "many", "many"),
    ],
)
def test_a_value_in_plain_text_gets_the_type_of_its_schema(types, text, value):
    reply = f"<tool_call>\n<function=add>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parse(reply, tool_format="qwen3_xml", tools={"add": {"a": types}}).loaded_calls == [("add", {"a": value})]


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_a_long_string_streams_before_its_call_ends(tool_format):
    text = TOOL_FORMATS[tool_format].write_calls([Call("add", {"a": "a long text. END"}, "a1b2c3d4e")])
    parser = OutputParser(ParserConfig(tool_format=tool_format, tools={"add": {"a": ["string"]}}))
    deltas = parser.add(text.partition("END")[0]).calls
    assert deltas[0].name == "add"
    assert "".join(delta.arguments for delta in deltas) == '{"a": "a long text. '


@pytest.mark.parametrize("tool_format", [name for name, each in TOOL_FORMATS.items() if not each.is_bare])
def test_a_call_that_a_limit_cuts_is_never_content(tool_format):
    text = TOOL_FORMATS[tool_format].write_calls([Call("add", {"a": "text"}, "a1b2c3d4e")])
    first_length = len(" to=functions." if tool_format == "harmony" else TOOL_FORMATS[tool_format].opener)
    for length in range(first_length, len(text)):
        assert not parse(text[:length], was_cut=True, tool_format=tool_format).content, text[:length]


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", "a < b, and <tool_c"),
        ("hermes", "Write <tool_call> to call."),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("pythonic", "See [1] and [print(a=1)]."),
    ],
)
def test_text_that_only_resembles_a_call_stays_content(tool_format, text):
    assert parse(text, tool_format=tool_format) == Parsed(content=text)


@pytest.mark.parametrize(
    ("has_begun", "text", "reasoning", "content"),
    [
        (False, "<think>\nIs 1 < 2?\n</think>\n\nYes.", "Is 1 < 2?", "Yes."),
        (False, "Write <think> like so.", "", "Write <think> like so."),
        (False, "<think>\n\n</think>\n\nNo.", "", "No."),
        (True, "Hm.</think>Yes.", "Hm.", "Yes."),
        (True, "Hm, cut off </th", "Hm, cut off </th", ""),
    ],
)
def test_reasoning_is_kept_apart_from_the_content(has_begun, text, reasoning, content):
    assert parse(text, reasoning=THINK, starts_in_reasoning=has_begun) == Parsed(reasoning=reasoning, content=content)


@pytest.mark.parametrize("markers", REASONING_MARKERS, ids=lambda markers: markers.opener)
def test_every_kind_of_reasoning_is_read(markers):
    text = f"{markers.opener}Hm.{markers.closer}{markers.after_closer}{markers.before_answer}Yes."
    tool_format = "harmony" if markers.before_answer else None
    assert parse(text, reasoning=markers, tool_format=tool_format) == Parsed(reasoning="Hm.", content="Yes.")


def test_a_call_inside_the_reasoning_stays_reasoning():
    parsed = parse(f"<think>{HERMES_CALL}</think>{HERMES_CALL}", reasoning=THINK, tool_format="hermes")
    assert parsed == Parsed(reasoning=HERMES_CALL, calls=[("add", '{"a": 1}')])


def test_a_call_that_ends_unclosed_reasoning_is_a_call_unless_a_limit_ended_the_reply():
    text = f"<think>Hm.\n{HERMES_CALL}"
    assert parse(text, reasoning=THINK, tool_format="hermes") == Parsed(reasoning="Hm.", calls=[("add", '{"a": 1}')])
    assert not parse(text, was_cut=True, reasoning=THINK, tool_format="hermes").calls


def test_a_format_that_only_a_response_template_declares_is_read():
    field = {"open": "<<", "close": ">>", "content": "json", "repeats": True}
    template = {"start_anchor": "assistant:", "fields": {"tool_calls": field, "content": {}}}
    declared = DeclaredCalls(openers=["<<"], closers=[">>"], special_tokens=[], response_template=template)
    parsed = parse('Sure. <<{"name": "add", "arguments": {"a": 1}}>>', tool_format=declared, tools=TOOLS)
    assert parsed == Parsed(content="Sure.", calls=[("add", '{"a": 1}')])
