"""The grammars that the tokenizer writes, as a worker follows them."""

import shutil
from contextlib import closing

import pytest
import transformers
from structlog.testing import capture_logs

from tests.tokenizer.driver import MESSAGES, CoreDriver, ProcessorDriver, allowed_token_ids
from tokenbus_common.errors import RequestError
from tokenbus_common.text.grammars.compiler import GrammarCompiler


def test_a_finished_grammar_also_allows_the_tokenizers_eos_token(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<300>").save_pretrained(folder)
    driver = ProcessorDriver.for_model(folder)
    submit = driver.process(prompt="a", sampling={"structured_outputs": {"choice": ["b"]}})
    matcher = GrammarCompiler(driver.files, driver.model_info).new_matcher(submit.grammar)
    matcher.consume_tokens(matcher.compute_ff_tokens())
    assert allowed_token_ids(matcher) == submit.stop_token_ids == [300, 332]


@pytest.fixture(scope="module")
def new_matcher(tiny_model):
    driver = ProcessorDriver.for_model(tiny_model)
    compiler = GrammarCompiler(driver.files, driver.model_info)

    def compile_request(structured_outputs):
        submit = driver.process(prompt="a", sampling={"structured_outputs": structured_outputs})
        return compiler.new_matcher(submit.grammar)

    return compile_request


def after_a_choice(items, **keywords):
    """An array whose first item the model chooses, so that the first mask does not reach the other items."""
    return {"json": {"type": "array", "prefixItems": [{"enum": [1, 2]}], "items": items, **keywords}}


def doubling_definitions(depth):
    definitions = {str(depth): {"const": "a"}}
    for level in range(depth):
        inner = {"$ref": f"#/$defs/{level + 1}"}
        definitions[str(level)] = {"type": "object", "properties": {"a": inner, "b": inner}, "required": ["a", "b"]}
    return {"$defs": definitions}


@pytest.mark.parametrize(
    "structured_outputs",
    [
        {"regex": r"\[[12], (a{100}){100}"},
        {"regex": r"\[[12], " + "a" * 40_000},
        after_a_choice({"const": "a" * 100}, minItems=100),
        after_a_choice({"$ref": "#/$defs/0"}, **doubling_definitions(4)),
        {"grammar": '%llguidance {"no_forcing": false}\nstart: /\\[[12], / b b\nb: a a\na: "aaaa"'},
    ],
    ids=["counted repetition", "long literal", "minItems", "references", "a client's grammar"],
)
def test_a_worker_never_expands_fixed_text_of_unbounded_length(new_matcher, structured_outputs):
    matcher = new_matcher(structured_outputs)
    for char in "[1,":
        assert matcher.consume_token(ord(char) - ord("!"))  # The tiny vocabulary begins with ASCII from "!" on.
    assert allowed_token_ids(matcher)
    assert matcher.compute_ff_tokens() == []


@pytest.mark.parametrize("grammar", ['root ::= pair\npair ::= "(" pair? ")"', 'start: pair\npair: "(" pair? ")"'])
@pytest.mark.parametrize(("text", "is_valid"), [("((()))", True), ("(()", False), ("()()", False)])
def test_a_grammar_is_read_as_gbnf_or_as_lark(new_matcher, grammar, text, is_valid):
    matcher = new_matcher({"grammar": grammar})
    matcher.consume_tokens([ord(char) - ord("!") for char in text])
    assert (matcher.is_accepting() and not matcher.is_error()) == is_valid


def test_short_fixed_text_is_forced_as_the_tokenizer_encodes_it(new_matcher):
    assert len(new_matcher({"choice": ["abc"]}).compute_ff_tokens()) == 3


def test_schemas_that_are_too_large_together_are_loosened_or_refused_if_strict(tiny_model):
    def chat(strict):
        tools = []
        for index in range(11):
            parameters = {"properties": {"a": {"const": str(index) + "a" * 200_000}}}
            tools.append({"function": {"name": f"tool{index}", "parameters": parameters, "strict": strict}})
        return {"messages": MESSAGES, "tools": tools}

    driver = ProcessorDriver.for_model(tiny_model)
    sampling = {"truncate_prompt_tokens": 8}
    assert len(driver.process(chat=chat(strict=False), sampling=sampling).grammar) < 10_000
    with pytest.raises(RequestError, match=r"a grammar of over \d+ characters"):
        driver.process(chat=chat(strict=True), sampling=sampling)


def test_a_tool_whose_schema_does_not_compile_keeps_its_name_and_takes_any_arguments(tiny_model):
    def chat(strict):
        parameters = {"properties": {"a": {"type": "string", "pattern": "("}}}
        return {
            "messages": MESSAGES,
            "tools": [{"function": {"name": "f", "parameters": parameters, "strict": strict}}],
        }

    sampling = {"truncate_prompt_tokens": 8}
    planned = ProcessorDriver.for_model(tiny_model).process(chat=chat(strict=False), sampling=sampling)
    driver = CoreDriver(tiny_model)
    with closing(driver.core), capture_logs() as logs:
        for attempt in range(2):  # The second request finds the verdicts on both grammars remembered.
            submit = driver.answer(attempt=attempt, chat=chat(strict=False), sampling=sampling)
            assert submit.grammar == planned.fallback_grammar != planned.grammar
            assert submit.fallback_grammar is None
        assert "cannot be used" in driver.answer(attempt=2, chat=chat(strict=True), sampling=sampling).message
    assert [entry["cause"] for entry in logs if "any arguments" in entry["event"]] == ["a schema is invalid"]
