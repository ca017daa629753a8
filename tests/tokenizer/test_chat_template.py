import shutil

import pytest

from tests.tokenizer.driver import MESSAGES, ProcessorDriver
from tokenbus_common.errors import RequestError

TOOLS = [{"function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
HISTORY = [
    *MESSAGES,
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]


@pytest.fixture
def with_template(tiny_model, tmp_path):
    def make_driver(template):
        path = tmp_path / "template.jinja"
        path.write_text(template)
        return ProcessorDriver.for_model(tiny_model, chat_template=path)

    return make_driver


def test_a_template_with_tool_support_gets_the_tools_and_decides_the_format(with_template):
    driver = with_template(
        "[TOOL_CALLS]{{ tools[0].function.name if tools }} "
        "{% for message in messages[1:2] %}{{ message.tool_calls[0].function.arguments.a }}{% endfor %}"
    )
    submit = driver.process(chat={"messages": HISTORY, "tools": TOOLS})
    assert driver.prompt_text(submit) == "[TOOL_CALLS]add 1"
    assert submit.parser_config.tool_format == "mistral"
    assert submit.grammar is None

    submit = driver.process(chat={"messages": MESSAGES, "tools": TOOLS, "tool_choice": "none"})
    assert driver.prompt_text(submit) == "[TOOL_CALLS] "
    assert submit.parser_config.tool_names == []


def test_a_template_without_tool_support_gets_the_tools_as_text(with_template):
    driver = with_template("{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}")
    text = driver.prompt_text(driver.process(chat={"messages": HISTORY, "tools": TOOLS}))
    assert text.startswith('[user]You can call these tools:\n{"name": "add"')
    assert '[assistant]<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>[user]<tool_response>' in text


@pytest.mark.parametrize(("eager", "reasoning"), [(1, "begun"), (0, "possible")])
def test_kwargs_reach_the_template_and_the_prompt_may_begin_the_reasoning(with_template, eager, reasoning):
    driver = with_template("{{ '<think>\n' if eager else 'a' }}{# </think> #}")
    submit = driver.process(chat={"messages": MESSAGES, "chat_template_kwargs": {"eager": eager}})
    assert submit.parser_config.reasoning == reasoning


def test_a_template_sees_the_prompt_time_as_now(with_template):
    driver = with_template("{% macro today() %}{{ strftime_now('%d %b %Y %H:%M') }}{% endmacro %}{{ today() }}")
    for prompt_time, text in [
        ("2001-02-03T23:59:00-08:00", "03 Feb 2001 23:59"),
        ("1999-12-31T00:01:00+09:00", "31 Dec 1999 00:01"),
    ]:
        assert driver.prompt_text(driver.process(chat={"messages": MESSAGES}, prompt_time=prompt_time)) == text
    assert "1999" not in driver.prompt_text(driver.process(chat={"messages": MESSAGES}))


def test_kwargs_cannot_replace_the_clock(with_template):
    driver = with_template("{{ 'a date' if strftime_now else 'no date' }}")
    with pytest.raises(RequestError, match="cannot set strftime_now"):
        driver.process(chat={"messages": MESSAGES, "chat_template_kwargs": {"strftime_now": False}})


@pytest.mark.parametrize("count", [0, 10**9], ids=["division by zero", "a range too long"])
def test_kwargs_that_break_the_template_are_the_clients_error(with_template, count):
    driver = with_template("{{ 1 / count | default(1) }}{{ range(count | default(1)) | length }}")
    with pytest.raises(RequestError, match="the chat template refuses"):
        driver.process(chat={"messages": MESSAGES, "chat_template_kwargs": {"count": count}})


def test_a_chat_with_tools_gets_the_named_tool_use_template(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("default")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "[TOOL_CALLS]{{ tools[0].function.name }}{# </think> #}"
    )
    driver = ProcessorDriver.for_model(folder)

    submit = driver.process(chat={"messages": MESSAGES})
    assert driver.prompt_text(submit) == "default"
    assert submit.parser_config.reasoning == "off"

    submit = driver.process(chat={"messages": MESSAGES, "tools": TOOLS})
    assert driver.prompt_text(submit) == "[TOOL_CALLS]add"
    assert submit.parser_config.tool_format == "mistral"
    assert submit.parser_config.reasoning == "possible"
