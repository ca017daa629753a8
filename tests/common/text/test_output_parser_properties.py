"""Properties of the OutputParser, over texts that are made of whole, cut and misplaced markers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.common.text.parsing import THINK, parse_chunks
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.text.tool_formats.interface import Call

QUICK_AND_SEEDED = settings(max_examples=40, derandomize=True, database=None, deadline=None)

TOOLS = {"add": {"a": ["string"], "b": ["object"]}, "add_more": {"a": ["string"], "b": ["object"]}}
WHITESPACE = [" ", "\n", "\x1c", "\u2003", "\n" * 17]
SYMBOLS = [*"{}[]()\"'\\,;:=<>", "{}", ', "id": "abc"', "\\u", "\\ud83d", "null", "1e"]


def fragments_of(tool_format):
    return [*filter(None, tool_format.markers), *tool_format.openers, THINK.opener, THINK.closer, *TOOLS, *SYMBOLS]


@st.composite
def replies(draw, tool_format):
    """A well-formed reply, with fragments and arbitrary text put into it or in place of a part of it."""
    names = draw(st.lists(st.sampled_from(list(TOOLS)), max_size=3))
    text = draw(st.sampled_from(["", "Hi", "<think>Hm</think>", "Hm</think>", "<think>Hm"]))
    if names:
        text += tool_format.write_calls([Call(name, {"a": '}"', "b": {"c": [1]}}, "a1b2c3d4e") for name in names])
    insertions = st.sampled_from(fragments_of(tool_format)) | st.sampled_from(WHITESPACE) | st.text(max_size=3)
    for insertion in draw(st.lists(insertions, max_size=8)):
        end = len(text) - draw(st.integers(0, len(text)))
        start = max(0, end - draw(st.sampled_from([0, 0, 1, 5])))
        text = text[:start] + insertion + text[end:]
    return text[: len(text) - draw(st.sampled_from([0, 0, 3, 20]))]


def splits_of(text):
    """Equal cuts give empty chunks, as tokens with no text do."""

    def split(cuts):
        return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]

    return st.lists(st.integers(0, len(text)), max_size=6).map(split)


@pytest.mark.parametrize("format_name", TOOL_FORMATS)
@QUICK_AND_SEEDED
@given(data=st.data())
def test_any_split_of_any_text_gives_the_same_result(format_name, data):
    reasoning = data.draw(st.sampled_from([None, THINK]))
    config = ParserConfig(
        reasoning=reasoning,
        starts_in_reasoning=bool(reasoning) and data.draw(st.booleans()),
        tool_format=format_name,
        tools=TOOLS,
        parallel_calls=data.draw(st.booleans()),
    )
    was_cut = data.draw(st.booleans())
    text = data.draw(replies(TOOL_FORMATS[format_name]))
    whole = parse_chunks([text], config, was_cut)
    (whole.reasoning + whole.content + "".join(map("".join, whole.calls))).encode()  # raises for a lone surrogate
    assert parse_chunks([*text, ""], config, was_cut) == whole
    assert parse_chunks(data.draw(splits_of(text)), config, was_cut) == whole


@pytest.mark.parametrize("format_name", TOOL_FORMATS)
@settings(QUICK_AND_SEEDED, max_examples=15)
@given(data=st.data())
def test_calls_come_back_as_written_whatever_their_arguments_hold(format_name, data):
    tool_format = TOOL_FORMATS[format_name]
    # A format with no escapes cannot write the marker that ends a string.
    unwritable = {getattr(tool_format, "value_closer", None), '<|"|>'}
    fragments = [fragment for fragment in fragments_of(tool_format) + WHITESPACE if fragment not in unwritable]
    strings = st.lists(st.sampled_from(fragments) | st.text(max_size=3), max_size=4).map("".join)
    arguments = st.fixed_dictionaries({"a": strings, "b": st.fixed_dictionaries({"c": st.lists(strings, max_size=2)})})
    calls = data.draw(st.lists(st.tuples(st.sampled_from(list(TOOLS)), arguments), min_size=1, max_size=3))
    text = tool_format.write_calls([Call(name, arguments, "a1b2c3d4e") for name, arguments in calls])
    parsed = parse_chunks(data.draw(splits_of(text)), ParserConfig(tool_format=format_name, tools=TOOLS))
    assert parsed.loaded_calls == calls
    assert not parsed.content
