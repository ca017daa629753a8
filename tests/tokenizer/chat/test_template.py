import shutil

import pytest

from tests.tokenizer.chat import templates
from tests.tokenizer.driver import MESSAGES, ProcessorDriver
from tokenbus_common.errors import RequestError

TOOLS = [{"function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]


@pytest.mark.parametrize("is_eager", [True, False])
def test_kwargs_reach_the_template_and_the_prompt_may_begin_the_reasoning(with_template, is_eager):
    driver = with_template("{{ 'a' if calm else '<think>\n' }}")
    submit = driver.process(chat={"messages": MESSAGES, "chat_template_kwargs": {"calm": not is_eager}})
    assert submit.parser_config.reasoning.opener == "<think>"
    assert submit.parser_config.starts_in_reasoning == is_eager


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
    (folder / "additional_chat_templates/tool_use.jinja").write_text("[TOOL_CALLS]{{ tools | tojson }}<think>")
    driver = ProcessorDriver.for_model(folder)

    submit = driver.process(chat={"messages": MESSAGES})
    assert driver.prompt_text(submit) == "default"
    assert submit.parser_config.reasoning is None

    submit = driver.process(chat={"messages": MESSAGES, "tools": TOOLS})
    assert driver.prompt_text(submit).startswith('[TOOL_CALLS][{"type": "function", "function": {"name": "add"')
    assert submit.parser_config.tool_format == "mistral"
    assert submit.parser_config.starts_in_reasoning


@pytest.mark.parametrize("is_flag", [True, False], ids=["--chat-template", "the model's own"])
def test_a_template_that_windows_saved_renders_as_a_clean_one(tiny_model, tmp_path, is_flag):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    path = folder / ("mine.jinja" if is_flag else "chat_template.jinja")
    path.write_text("user:\r\n{{ messages[0].content }}\r\n", encoding="utf-8-sig")
    driver = ProcessorDriver.for_model(folder, chat_template=path if is_flag else None)
    assert driver.prompt_text(driver.process(chat={"messages": MESSAGES})) == "user:\nHello"


@pytest.mark.parametrize("system", [[], [{"role": "developer", "content": "Be brief."}]], ids=["no system", "system"])
@pytest.mark.parametrize(
    ("response_format", "words"),
    [({"json": {"title": "Sum"}}, '{"title": "Sum"}'), ({"json_object": True}, "a JSON object.")],
)
def test_a_response_format_is_stated_only_beside_tools(with_template, system, response_format, words):
    driver = with_template(templates.BY_FORMAT["qwen3_xml"])
    chat = {"messages": [*system, {"role": "user", "content": "Add."}], "response_format": response_format}
    prompt = driver.render(chat={**chat, "tools": TOOLS})
    assert f"{words}[user]Add." in prompt
    assert prompt.count("[system]") == 1
    assert ("Be brief." in prompt) == bool(system)
    assert words not in driver.render(chat=chat)
