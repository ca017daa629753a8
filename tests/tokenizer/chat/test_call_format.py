import pytest

from tests.tokenizer.chat import templates
from tests.tokenizer.driver import MESSAGES
from tokenbus_common.errors import RequestError

TOOLS = [{"function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
CHAT = {"messages": MESSAGES, "tools": TOOLS}


def format_for(driver):
    return driver.process(chat=CHAT, sampling={"truncate_prompt_tokens": 8}).parser_config.tool_format


@pytest.mark.parametrize("name", templates.BY_FORMAT)
def test_the_format_is_the_one_that_reads_the_templates_own_call(with_template, name):
    assert format_for(with_template(templates.BY_FORMAT[name])) == name


def test_text_that_the_template_never_renders_decides_nothing(with_template):
    driver = with_template("{# tools [TOOL_CALLS] </think> #}" + templates.NO_TOOLS)
    assert format_for(driver) == "hermes"
    assert driver.render(chat=CHAT).startswith('[user]You can call these tools:\n{"name": "add"')
    assert driver.process(chat={"messages": MESSAGES}).parser_config.reasoning is None


def test_a_template_that_renders_no_calls_gets_the_format_of_its_instructions(with_template):
    driver = with_template("{{ 'Call with <|tool_call_start|>.' if tools }}" + templates.LISTS_TOOLS)
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [*MESSAGES, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    assert format_for(driver) == "lfm2"
    assert "[assistant]<|tool_call_start|>[add(a=1)]<|tool_call_end|>[tool]2" in driver.render(
        chat=CHAT | {"messages": history}
    )


def test_tools_are_refused_where_no_format_reads_the_calls_unless_the_flag_names_one(with_template):
    driver = with_template(templates.UNKNOWN_FORMAT)
    assert driver.process(chat={"messages": MESSAGES})
    with pytest.raises(RequestError, match=r"CALL probe_tool WITH.*--tool-call-format"):
        format_for(driver)
    assert format_for(with_template(templates.UNKNOWN_FORMAT, tool_call_format="llama3")) == "llama3"


def test_tool_choice_none_hides_the_tools(with_template):
    driver = with_template(templates.BY_FORMAT["hermes"])
    chat = CHAT | {"tool_choice": "none"}
    assert driver.render(chat=chat) == "[user]Hello[assistant]"
    submit = driver.process(chat=chat)
    assert submit.parser_config.tool_format is None
    assert submit.grammar is None
