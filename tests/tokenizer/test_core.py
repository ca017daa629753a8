import shutil
from contextlib import closing

import pytest

from tests.tokenizer.driver import MESSAGES, CoreDriver, ProcessorDriver
from tokenbus_common.errors import FatalError
from tokenbus_tokenizer import grammar_validator, prompt_pool
from tokenbus_tokenizer.sandbox import client as sandbox_client
from tokenbus_tokenizer.sandbox.job import EXIT_LOST, JobResult

# The kwargs make this template as costly as a test needs.
TEMPLATE = """
{%- if spin %}{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}{% endif %}
{{- "x" * (width | default(0)) }}
{%- for message in messages %}{{ message.content }}{{ suffix }}{% endfor %}"""
SLOW_REGEX = "a?" * 100_000
LARGE_PROMPT = "word " * 8000
TRUNCATED = {"truncate_prompt_tokens": 7}  # so that a prompt of any length has to be encoded


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("core") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def shared_driver(model):
    driver = CoreDriver(model)
    with closing(driver.core):
        yield driver


@pytest.fixture
def driver(shared_driver):
    yield shared_driver
    shared_driver.core.reset(0)
    assert shared_driver.drain() == []


def constrained(**structured_outputs):
    return {"prompt": "a", "sampling": {"structured_outputs": structured_outputs}}


def chat(messages=MESSAGES, **kwargs):
    return {"chat": {"messages": messages, "chat_template_kwargs": kwargs}}


def types(messages):
    return [message.type for message in messages]


def test_a_local_copy_of_another_model_is_refused(model, tiny_model):
    with pytest.raises(FatalError, match=r"refused: the config or tokenizer .* differs"):
        CoreDriver(model, local_copy=str(tiny_model))


def test_a_bad_request_fails_with_its_code_and_cause(driver):
    failed = driver.answer(prompt="")
    assert failed.code == "invalid_request"
    assert "empty" in failed.message


@pytest.mark.parametrize(
    ("structured_outputs", "cause"),
    [({"regex": "("}, "cannot be used"), ({"json": {"type": "nonsense"}}, "nonsense")],
)
def test_a_broken_grammar_is_refused(driver, structured_outputs, cause):
    assert cause in driver.answer(**constrained(**structured_outputs)).message


def test_a_regex_that_would_take_gigabytes_is_stopped(driver):
    failed = driver.answer(**constrained(regex=SLOW_REGEX))
    assert failed.code == "invalid_request"
    assert "compiling the schema or grammar takes more than the limit" in failed.message


def test_a_schema_that_overflows_the_stack_is_refused(driver):
    definitions = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(3000)}
    definitions["3000"] = {"type": "integer"}
    failed = driver.answer(**constrained(json={"$defs": definitions, "$ref": "#/$defs/0"}))
    assert failed.code == "invalid_request"
    assert "nested too deeply" in failed.message


def test_the_deepest_schema_that_a_request_may_have_is_accepted(driver):
    schema = {"type": "integer"}
    for _ in range(62):
        schema = {"type": "array", "items": schema}
    assert driver.answer(**constrained(json=schema)).type == "submit"


def test_known_grammars_are_answered_at_once_while_slow_ones_compile(driver):
    assert driver.answer(**constrained(regex="known")).type == "submit"
    assert driver.send(1, **constrained(regex=SLOW_REGEX)) == []
    assert types(driver.send(2, **constrained(regex="known"))) == ["submit"]
    assert types(driver.send(3, **constrained(json_object=True))) == ["submit"]


def test_a_new_simple_grammar_overtakes_slow_grammars(driver):
    num_slow = 8
    for attempt in range(num_slow):
        driver.send(attempt, **constrained(regex=f"{SLOW_REGEX}{attempt}"))
    driver.send(num_slow, **constrained(regex="simple"))
    answers = []
    while "submit" not in types(answers):
        answers += driver.wait()
    assert len(answers) <= num_slow


def test_a_cancel_spares_other_requests_with_the_same_grammar(driver):
    for attempt in (1, 2, 3):
        assert driver.send(attempt, **constrained(regex="shared")) == []
    driver.cancel(1)
    assert [submit.route.attempt for submit in driver.drain()] == [2, 3]


@pytest.mark.parametrize(
    "request_fields",
    [constrained(regex=SLOW_REGEX), {"prompt": "1" * 4_000_000, "sampling": TRUNCATED}],
    ids=["grammar", "prompt"],
)
def test_a_cancelled_request_is_never_answered(driver, request_fields):
    for attempt in (1, 2):
        assert driver.send(attempt, **request_fields) == []
    for attempt in (1, 2, 99):
        driver.cancel(attempt)
    assert driver.drain() == []


@pytest.mark.parametrize(
    ("module", "limit", "request_fields", "num_bytes"),
    [
        (grammar_validator, "MAX_WAITING_BYTES", constrained(regex=SLOW_REGEX), 500_000),
        (prompt_pool, "MAX_LARGE_QUEUE_BYTES", {"prompt": LARGE_PROMPT, "sampling": TRUNCATED}, 50_000),
        (prompt_pool, "MAX_HUGE_QUEUE_BYTES", {"prompt": "a" * 2_000_000, "sampling": TRUNCATED}, 3_000_000),
    ],
    ids=["grammars", "large prompts", "huge prompts"],
)
def test_a_full_queue_refuses_until_a_request_leaves(driver, monkeypatch, module, limit, request_fields, num_bytes):
    monkeypatch.setattr(module, limit, num_bytes)
    assert driver.send(1, **request_fields) == []
    assert [failed.code for failed in driver.send(2, **request_fields)] == ["overloaded"]
    driver.cancel(1)
    assert driver.send(3, **request_fields) == []
    driver.cancel(3)

    monkeypatch.setattr(module, limit, 5 * num_bytes)
    refusals = [failed for attempt in range(4, 13) for failed in driver.send(attempt, tenant="a", **request_fields)]
    assert "kept for other tenants" in refusals[0].message
    assert driver.send(13, tenant="b", **request_fields) == []


def test_a_large_prompt_is_answered_later_and_a_small_one_at_once(driver):
    assert driver.send(1, prompt=LARGE_PROMPT, sampling=TRUNCATED) == []
    assert types(driver.send(2, prompt="word")) == ["submit"]
    assert types(driver.wait()) == ["submit"]


def test_a_prompt_with_too_many_characters_to_fit_is_refused_at_once(driver):
    (failed,) = driver.send(prompt=LARGE_PROMPT)
    assert "40000 characters" in failed.message


@pytest.mark.parametrize(
    "request_fields",
    [
        {"prompt": LARGE_PROMPT + "🦀", "task": "tokenize"},
        {"prompt": [40] * 40_000, "task": "detokenize"},
        {"prompt": LARGE_PROMPT, "sampling": {**TRUNCATED, "structured_outputs": {"regex": "large"}}},
        {**chat(MESSAGES * 10, suffix="long " * 1000), "task": "tokenize"},
        chat(width=3),
    ],
    ids=["tokenize", "detokenize", "with a grammar", "a short chat with a long prompt", "a number in the kwargs"],
)
def test_the_sandbox_gives_the_same_answer_as_the_main_loop_would(driver, model, request_fields):
    assert driver.send(**request_fields) == []
    assert driver.wait() == [ProcessorDriver.for_model(model).process(**request_fields)]


def test_an_endless_template_leaves_the_main_loop_and_is_stopped(driver, monkeypatch):
    monkeypatch.setattr(prompt_pool, "BASE_CPU_SECONDS", 0.2)
    assert driver.send(**chat(spin=True)) == []
    assert "processor time" in driver.wait()[0].message


def test_a_template_that_would_take_gigabytes_is_stopped(driver):
    assert "MiB of memory" in driver.answer(**chat(width=4 << 30)).message


def test_costly_prompts_hold_up_no_grammar_and_huge_ones_no_large_one(driver, monkeypatch):
    monkeypatch.setattr(prompt_pool, "BASE_CPU_SECONDS", 600)
    huge_chat = chat([{"role": "user", "content": "a" * 2_000_000}], spin=True)
    for attempt in (1, 2):
        driver.send(attempt, **huge_chat)
    assert driver.answer(prompt=LARGE_PROMPT, task="tokenize").type == "direct_result"
    for attempt in (3, 4):
        driver.send(attempt, **chat(spin=True))
    assert driver.answer(**constrained(regex="not held up")).type == "submit"


@pytest.mark.parametrize("content", ["a", LARGE_PROMPT], ids=["grammar queue", "prompt sandbox"])
def test_a_submit_that_the_bus_would_refuse_fails_alone(model, content):
    """msgpack allows a number as a key, and a format with untyped values passes the parameters' names on."""
    tools = [{"function": {"name": "add", "parameters": {"properties": {1: {"type": "integer"}}}}}]
    driver = CoreDriver(model, tool_call_format="qwen3_xml")
    with closing(driver.core):
        messages = [{"role": "user", "content": content}]
        failed = driver.answer(chat={"messages": messages, "tools": tools}, sampling=TRUNCATED)
        assert failed.code == "invalid_request"
        assert "add" in failed.message
        assert driver.answer(**constrained(regex="next")).type == "submit"


def test_a_small_tool_schema_that_is_costly_to_expand_leaves_the_main_loop(model, monkeypatch):
    monkeypatch.setattr(prompt_pool, "BASE_CPU_SECONDS", 0.2)
    definitions = {f"{level}": {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(7)}
    definitions["7"] = {}
    properties = {f"{index}": {"$ref": "#/$defs/0"} for index in range(900)}
    tools = [{"function": {"name": "add", "parameters": {"$defs": definitions, "properties": properties}}}]
    driver = CoreDriver(model, tool_call_format="qwen3_xml")
    with closing(driver.core):
        assert driver.send(chat={"messages": MESSAGES, "tools": tools}, sampling=TRUNCATED) == []
        (failed,) = driver.wait()
        assert "rendering and tokenizing the prompt takes more than the limit" in failed.message


def test_a_lost_job_fails_its_request_and_loosens_no_later_schema(driver, model, monkeypatch):
    tools = [{"function": {"name": "add", "parameters": {"properties": {"lost": {"type": "integer"}}}}}]
    request = {"chat": {"messages": MESSAGES, "tools": tools}, "sampling": TRUNCATED}
    with monkeypatch.context() as patch:
        patch.setattr(sandbox_client, "JobResult", lambda _, output, limits: JobResult(EXIT_LOST, b"", limits))
        assert driver.answer(**request).code == "internal"
    assert driver.answer(**request).grammar == ProcessorDriver.for_model(model).process(**request).grammar
