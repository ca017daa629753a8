"""Properties of the OutputParser, over texts that are made of whole, cut and misplaced markers."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.detokenizer.parsing import TOOL_NAMES, Parsed, parse_chunks
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_detokenizer.output_parser import THINK_MARKERS

QUICK_AND_SEEDED = settings(max_examples=100, derandomize=True, database=None, deadline=None)

# The patterns allow 16 whitespace characters in a row, so the runs lie on both sides of that.
WHITESPACE = [" ", "\n", "\x1c", "\u2003", " " * 15, "\n" * 16, " " * 17, " " * 40]
JSON_FRAGMENTS = ["{", "}", "{}", "[", "]", '"', "\\", ",", ";", ":", ', "id": "abc"']


def fragments_of(tool_format):
    headers = [tool_format.header_for(name) for name in TOOL_NAMES]
    first_calls = [tool_format.opening + headers[0] + "{}", "[TOOL_CALLS]add[ARGS]{}"]
    parts = [tool_format.opening, tool_format.separator, tool_format.closing, *tool_format.markers]
    return [*first_calls, *headers, *parts, *THINK_MARKERS, *TOOL_NAMES, *JSON_FRAGMENTS, *WHITESPACE]


@st.composite
def replies(draw, tool_format):
    """A well-formed reply, with fragments and arbitrary text put into it or in place of a part of it."""
    calls = [(name, '{"a": "}\\""}') for name in draw(st.lists(st.sampled_from(TOOL_NAMES), max_size=3))]
    text = draw(st.sampled_from(["", "Hi", "<think>Hm</think>", "Hm</think>"]))
    if calls:
        text += tool_format.write_calls(calls)
    insertions = st.sampled_from(fragments_of(tool_format)) | st.sampled_from(WHITESPACE) | st.text(max_size=3)
    for insertion in draw(st.lists(insertions, max_size=8)):
        end = len(text) - draw(st.integers(0, len(text)))
        start = max(0, end - draw(st.sampled_from([0, 0, 1, 5])))
        text = text[:start] + insertion + text[end:]
    return text


def splits_of(text):
    """Equal cuts give empty chunks, as tokens with no text do."""

    def split(cuts):
        return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]

    return st.lists(st.integers(0, len(text)), max_size=6).map(split)


@pytest.mark.parametrize("format_name", TOOL_FORMATS)
@QUICK_AND_SEEDED
@given(data=st.data(), reasoning=st.sampled_from(["off", "possible", "begun"]), parallel_calls=st.booleans())
def test_any_split_of_any_text_gives_the_same_result(format_name, data, reasoning, parallel_calls):
    config = ParserConfig(
        reasoning=reasoning, tool_format=format_name, tool_names=TOOL_NAMES, parallel_calls=parallel_calls
    )
    text = data.draw(replies(TOOL_FORMATS[format_name]))
    whole = parse_chunks([text], config)
    assert parse_chunks([*text, ""], config) == whole
    assert parse_chunks(data.draw(splits_of(text)), config) == whole


@pytest.mark.parametrize("format_name", TOOL_FORMATS)
@settings(QUICK_AND_SEEDED, max_examples=30)
@given(data=st.data())
def test_calls_come_back_as_written_whatever_their_arguments_hold(format_name, data):
    tool_format = TOOL_FORMATS[format_name]
    strings = st.lists(st.sampled_from(fragments_of(tool_format)) | st.text(max_size=3), max_size=4).map("".join)
    arguments = st.dictionaries(strings, strings | st.dictionaries(strings, strings, max_size=2), max_size=2)
    call = st.tuples(st.sampled_from(TOOL_NAMES), arguments.map(json.dumps))
    calls = data.draw(st.lists(call, min_size=1, max_size=3))
    chunks = data.draw(splits_of(tool_format.write_calls(calls)))
    assert parse_chunks(chunks, ParserConfig(tool_format=format_name, tool_names=TOOL_NAMES)) == Parsed(calls=calls)
