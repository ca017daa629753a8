import pytest

from tests.tokenizer.driver import MESSAGES, ProcessorDriver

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
