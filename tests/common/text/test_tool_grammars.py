"""Each format's grammar, held against its own parser and against jsonschema."""

import datetime
import enum
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.common.text.grammars import OTHER_TOKEN, vocabulary
from tests.common.text.parsing import THINK, parse
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import StructuredOutputs
from tokenbus_common.text.grammars.schema_cleanup import MAX_RECORD_CHARS, clean_schema
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.reasoning import HARMONY_REASONING
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.text.tool_formats.interface import Call
from tokenbus_tokenizer.reply_grammar import ReplyShape, reply_grammar

BOOK = {
    "properties": {
        "city": {"type": "string"},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "class": {"enum": ["first", "second"]},
        "return": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}\d$"},
        "initials": {"type": "string", "minLength": 1, "maxLength": 3},
        "sleeper": {"type": "boolean"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}, {"type": "boolean"}], "items": False},
    },
    "required": ["city", "seats"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"type": "string"}, "next": {"$ref": "#/$defs/stop"}},
            "required": ["at"],
            "additionalProperties": False,
        }
    },
}
SCHEMAS = {"book": BOOK, "book_none": {}}
TOOLS = [ToolSchema.of(name, schema, strict=True) for name, schema in SCHEMAS.items()]
BOOKING = {
    "stops": [{"at": 'O\'Hare "B"', "next": {"at": "Voss"}}],
    "seats": 2,
    "city": 'Tromsø, "N" <b>\n\\ 2',
    "return": None,
    "sleeper": True,
    "class": "first",
}
TEXT_FORMATS = ["qwen3_xml", "glm47", "gemma4", "lfm2"]


class Model:
    """One format, in a vocabulary that has its markers as tokens or in one that spells them."""

    def __init__(self, name, has_tokens):
        self.name = name
        self.format = TOOL_FORMATS[name]
        self.reasoning = HARMONY_REASONING if name == "harmony" else THINK
        self.markers = (*self.format.markers, self.reasoning.opener, self.reasoning.closer)
        self.vocabulary = vocabulary(self.markers if has_tokens else ())

    def matcher(self, tools=TOOLS, **fields):
        return self.vocabulary.matcher(
            ReplyShape(tool_format=self.format, tools=tools, reasoning=self.reasoning, **fields)
        )

    def call(self, name="book", **arguments):
        return self.format.write_calls([Call(name, arguments, "a1b2c3d4e")])

    def thought(self, text):
        return self.reasoning.opener + text + self.reasoning.closer + self.reasoning.after_closer

    def parse(self, text, tools=TOOLS):
        types = {tool.name: tool.parameter_types() for tool in tools}
        return parse(text, tool_format=self.name, tools=types, reasoning=self.reasoning)


@pytest.fixture(params=[True, False], ids=["tokens", "spelled"])
def has_tokens(request):
    return request.param


@pytest.fixture(params=TOOL_FORMATS)
def model(request, has_tokens):
    return Model(request.param, has_tokens)


def test_whatever_a_forced_model_writes_is_a_call_that_fits_its_schema(model):
    matcher = model.matcher(requires_call=True)
    rng = random.Random(0)
    for _ in range(8):
        text = model.vocabulary.random_reply(matcher, rng, endings=model.markers)
        parsed = model.parse(text)
        assert parsed.calls, text
        assert not parsed.content, text
        for name, arguments in parsed.loaded_calls:
            jsonschema.validate(arguments, SCHEMAS[name], format_checker=jsonschema.FormatChecker())
            assert name == "book" or arguments == {}


@pytest.mark.parametrize("requires_call", [True, False])
def test_a_written_call_is_allowed_with_its_arguments_in_any_order(model, requires_call):
    matcher = model.matcher(requires_call=requires_call, thinking="possible")
    text = model.call(**BOOKING)
    assert model.vocabulary.allows(matcher, text)
    assert model.vocabulary.allows(matcher, model.thought("A <b>call</b>?") + text)
    assert model.parse(model.thought("Hm.") + text).loaded_calls == [("book", BOOKING)]


def test_with_auto_any_text_is_allowed_but_no_wrong_call(model):
    matcher = model.matcher(thinking="possible")
    answer = model.reasoning.before_answer
    assert model.vocabulary.allows(matcher, f"{answer}a < b [1] {{x}} {OTHER_TOKEN} ø")
    assert model.vocabulary.allows(matcher, model.thought("Hm.") + answer + "Yes.")
    wrong_calls = [model.call(city="a"), model.call(city="a", seats=0), model.call(city="a", seats=1, more=1)]
    if model.name != "pythonic":  # Only a real tool's name makes a call of a bare list.
        wrong_calls.append(model.call("other"))
    for text in wrong_calls:
        assert not model.vocabulary.allows(matcher, text)
        assert not model.vocabulary.allows(matcher, model.thought("Hm.") + text)
    if model.name != "harmony":
        assert model.vocabulary.allows(matcher, "One moment. " + model.call(city="a", seats=1))
        assert not model.vocabulary.allows(matcher, "One moment. " + model.call(city="a", seats=0))


def test_with_a_response_format_the_reply_is_a_call_or_the_schema_after_any_reasoning(model):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    matcher = model.matcher(structured=StructuredOutputs(json=schema), thinking="begun")
    thought = model.thought("Hm.").removeprefix(model.reasoning.opener)
    answer = model.reasoning.before_answer
    assert model.vocabulary.allows(matcher, thought + model.call("book_none"))
    assert model.vocabulary.allows(matcher, thought + answer + '{"name": "Ada"}')
    assert not model.vocabulary.allows(matcher, thought + answer + "Ada")
    assert not model.vocabulary.allows(matcher, "Hm.")


@pytest.mark.parametrize("name", [name for name in TOOL_FORMATS if name != "harmony"])
def test_a_second_call_is_allowed_only_with_parallel_calls(name):
    model = Model(name, has_tokens=True)
    text = model.format.write_calls([Call("book_none", {}, "a1b2c3d4e")] * 2)
    assert model.vocabulary.allows(model.matcher(), text)
    assert not model.vocabulary.allows(model.matcher(parallel_calls=False), text)


@pytest.mark.parametrize("name", ["qwen3_xml", "glm47", "gemma4"])
def test_a_string_may_hold_an_added_token_that_is_text(name):
    model = Model(name, has_tokens=True)
    assert model.vocabulary.allows(model.matcher(), model.call(city=f"a{OTHER_TOKEN}b", seats=1))


@pytest.mark.parametrize("name", ["hermes", *TEXT_FORMATS])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, {"a": [1, "b", None]}),
        ({"properties": {"a": {"$ref": "https://example.com/a.json"}}}, {"a": {"b": [1.5]}}),
        ({"properties": {"a": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}}, {"a": 1}),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, {"a": 1}),
    ],
    ids=["uniqueItems", "remote reference", "overlapping oneOf", "broken reference"],
)
def test_what_cannot_be_enforced_is_loosened_unless_the_tool_is_strict(name, schema, arguments):
    model = Model(name, has_tokens=True)
    loose = [ToolSchema.of("book", schema, strict=False)]
    assert model.vocabulary.allows(model.matcher(loose), model.call(**arguments))
    assert model.parse(model.call(**arguments), loose).loaded_calls == [("book", arguments)]
    with pytest.raises((RequestError, AssertionError), match=r"uniqueItems|oneOf|reference"):
        model.matcher([ToolSchema.of("book", schema, strict=True)])


@pytest.mark.parametrize("name", ["hermes", *TEXT_FORMATS])
@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"additionalProperties": {"type": "integer"}}, {"x": 1, "y": 2}, {"x": "a"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": BOOK["$defs"]["stop"] | {"properties": {"at": True}}}}, {"at": 1}, {}),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {}, "b": {}}}, {"b": 1}, {}),
        ({"properties": {"a": {"const": {"b": [1, "c"]}}}}, {"a": {"b": [1, "c"]}}, {"a": {"b": [1]}}),
        (
            {"properties": {f"p{index}": {"type": "integer"} for index in range(70)}, "required": ["p68"]},
            {"p69": 1, "p3": 1, "p68": 1},
            {"p69": 1},
        ),
        (
            {
                "properties": {"a": {"type": "object", "properties": {"enum": {"$ref": "#/$defs/b"}}}},
                "$defs": {"b": {"type": "integer"}},
            },
            {"a": {"enum": 1}},
            {"a": {"enum": "b"}},
        ),
        ({"properties": {"a": {"type": "integer"}}, "required": None}, {"a": 1}, {"a": "b"}),
        ({"properties": {"a": {"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}}}, {"a": -1.5}, {"a": 10**39}),
    ],
    ids=[
        "a record",
        "a reference at the root",
        "anyOf at the root",
        "a constant object",
        "70 parameters",
        "a property named enum",
        "null for a list",
        "the range of float32",
    ],
)
def test_unusual_parameters_are_enforced(name, schema, right, wrong):
    model = Model(name, has_tokens=True)
    matcher = model.matcher([ToolSchema.of("book", schema, strict=True)])
    assert model.vocabulary.allows(matcher, model.call(**right))
    assert not model.vocabulary.allows(matcher, model.call(**wrong))


@pytest.mark.parametrize("name", ["hermes", "gemma4", "lfm2"])
def test_tools_with_one_schema_share_its_rules(name):
    model = Model(name, has_tokens=True)
    tools = [ToolSchema.of(f"book{index}", BOOK, strict=True) for index in range(50)]
    one, many = (
        reply_grammar(ReplyShape(tool_format=model.format, tools=some), model.vocabulary.hidden_tokens)
        for some in (tools[:1], tools)
    )
    assert len(many) - len(one) < 100 * len(tools)
    assert model.vocabulary.allows(model.matcher(tools), model.call("book49", city="Voss", seats=1))


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (r"^{.*}$", "{a}", "a"),
        (r"^a[^]$", "a]", "a"),
        (r"^[^[\]]+$", "ab", "a["),
        (r"^[^]]+$", "a[", "a]"),
        (r"^[\s-_a&&]+$", " -_&a", "b"),
        (r"^\<[^\0]{,2}\>\Z", "<ab>", "<abc>"),
        (r"^\p{Lu}[[:digit:]]{1,2}\{$", "Ø12{", "ø1{"),
    ],
)
def test_a_pattern_is_read_as_javascript_and_python_read_it(name, pattern, right, wrong):
    model = Model(name, has_tokens=True)
    schema = {"properties": {"a": {"type": "string", "pattern": pattern}}}
    matcher = model.matcher([ToolSchema.of("book", schema, strict=True)])
    assert model.vocabulary.allows(matcher, model.call(a=right))
    assert not model.vocabulary.allows(matcher, model.call(a=wrong))


@pytest.mark.parametrize("requires_call", [True, False])
def test_granite_3_may_spell_its_opener_without_the_bars(requires_call):
    model = Model("granite3", has_tokens=True)
    granite = vocabulary(("<|tool_call|>",))
    matcher = granite.matcher(ReplyShape(tool_format=model.format, tools=TOOLS, requires_call=requires_call))
    text = model.call(city="a", seats=1).replace("|", "")
    assert granite.allows(matcher, text)
    assert not granite.allows(matcher, text.replace("1", "0"))
    assert model.parse(text).loaded_calls == [("book", {"city": "a", "seats": 1})]


@pytest.mark.parametrize("name", ["hermes", "lfm2"])
def test_a_string_may_hold_unicode_escapes(name):
    model = Model(name, has_tokens=True)
    text = model.call(city="Tromsø", seats=1).replace("ø", r"\u00f8")
    assert model.vocabulary.allows(model.matcher(), text)
    assert model.parse(text).loaded_calls == [("book", {"city": "Tromsø", "seats": 1})]


@pytest.mark.parametrize("pattern", ["^.+$", "^[^A-Z]*$", "r", r"^[a-zø\s]+$"])
def test_a_string_with_a_pattern_cannot_begin_an_escape_that_only_a_control_character_would_finish(pattern):
    model = Model("hermes", has_tokens=True)
    schema = {"properties": {"a": {"type": "string", "pattern": pattern}}}
    matcher = model.matcher([ToolSchema.of("book", schema, strict=True)])
    text = model.call(a="tromsø")
    assert model.vocabulary.allows(matcher, text)
    token_ids = model.vocabulary.tokenizer.encode(text.partition("ø")[0] + r"\u").ids
    assert matcher.validate_tokens(token_ids) < len(token_ids)


def test_a_pattern_with_no_control_characters_leaves_other_strings_their_escapes():
    model = Model("hermes", has_tokens=True)
    properties = {"city": {"type": "string"}, "code": {"type": "string", "pattern": r"^\d+\.\d$"}}
    matcher = model.matcher(structured=StructuredOutputs(json={"type": "object", "properties": properties}))
    assert model.vocabulary.allows(matcher, r'{"city": "Troms\u00f8"}')


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize(
    ("format_name", "right", "wrong"),
    [
        ("email", "ada@example.com", ".ada@example.com"),
        ("duration", "P1DT2H", "P1W2D"),
        ("hostname", "a-1.example.com", "a" * 64),
        ("hostname", "a." * 126 + "a", "a." * 127 + "a"),
        ("emoji", "🚂👍🏽", "1"),
    ],
    ids=["email", "duration", "a hostname's label", "a hostname's length", "emoji"],
)
def test_a_format_that_zod_restates_with_look_ahead_is_enforced(name, format_name, right, wrong):
    model = Model(name, has_tokens=True)
    schema = {"properties": {"a": {"type": "string", "format": format_name, "pattern": "^(?=.).*$"}}}
    matcher = model.matcher([ToolSchema.of("book", schema, strict=True)])
    assert model.vocabulary.allows(matcher, model.call(a=right))
    assert not model.vocabulary.allows(matcher, model.call(a=wrong))


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("key_type", "right", "wrong"),
    [
        (Colour, "red", "blue"),
        (Literal["red"], "red", "blue"),
        (datetime.date, "2024-02-29", "2023-02-29"),
        (Annotated[str, pydantic.Field(min_length=1, max_length=3)], "red", "blue"),
    ],
    ids=["an enum", "a constant", "a format", "a length"],
)
def test_the_keys_of_a_record_are_enforced(key_type, right, wrong):
    model = Model("hermes", has_tokens=True)
    schema = pydantic.create_model("Book", a=dict[key_type, int]).model_json_schema()
    matcher = model.matcher([ToolSchema.of("book", schema, strict=True)])
    assert model.vocabulary.allows(matcher, model.call(a={right: 1}))
    assert not model.vocabulary.allows(matcher, model.call(a={wrong: 1}))
    assert not model.vocabulary.allows(matcher, model.call(a={right: "one"}))


def test_nested_records_do_not_grow_exponentially():
    schema = {"type": "integer"}
    for _ in range(7):
        schema = {"type": "object", "propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    assert len(json.dumps(clean_schema(schema, strict=False))) < 2 * MAX_RECORD_CHARS
