import pytest

from tests.tokenizer.chat import templates
from tests.tokenizer.driver import MESSAGES

ALWAYS_THINKS = templates.NO_TOOLS + "<think>"


@pytest.mark.parametrize(("asked", "given"), [("low", "low"), ("minimal", "low"), ("max", "high")])
def test_the_template_gets_the_nearest_effort_that_it_accepts(with_template, asked, given):
    prompt = with_template(templates.REASONING).render(chat={"messages": MESSAGES, "reasoning_effort": asked})
    assert prompt.startswith(f"[effort {given}]")
    assert prompt.endswith("<think>")


@pytest.mark.parametrize("template", [templates.REASONING, ALWAYS_THINKS], ids=["with a switch", "with none"])
def test_effort_none_turns_the_reasoning_off(with_template, template):
    driver = with_template(template)
    chat = {"messages": MESSAGES, "reasoning_effort": "none"}
    assert driver.render(chat=chat).endswith("[assistant]<think></think>")
    assert not driver.process(chat=chat).parser_config.starts_in_reasoning


def test_structured_outputs_close_the_reasoning_and_a_response_format_leaves_it_open(with_template):
    driver = with_template(ALWAYS_THINKS)
    json_object = {"json_object": True}
    prompt = driver.render(chat={"messages": MESSAGES}, sampling={"structured_outputs": json_object})
    assert prompt.endswith("<think></think>")
    assert driver.render(chat={"messages": MESSAGES, "response_format": json_object}).endswith("<think>")
