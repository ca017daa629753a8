import pytest

from tests.tokenizer.chat import templates

TOOLS = [{"function": {"name": "book", "description": "Reserves seats.", "parameters": {}}}]
TEMPLATES = templates.BY_FORMAT | {
    "no tools": templates.NO_TOOLS,
    "lists tools": templates.LISTS_TOOLS,
    "alternating": templates.ALTERNATING,
    "reasoning": templates.REASONING,
}
START = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": [{"type": "text", "text": "Prefer trains."}]},
    {"role": "user", "content": "Book two trips."},
]


def tool_turn(*arguments, **fields):
    calls = []
    results = []
    for index, text in enumerate(arguments):
        calls.append({"id": f"call_with_a_long_id_{index}", "function": {"name": "book", "arguments": text}})
        results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": f"Ticket {index}."})
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


@pytest.fixture(params=TEMPLATES)
def render(request, with_template):
    driver = with_template(TEMPLATES[request.param])
    return lambda messages, **fields: driver.render(chat={"messages": messages, "tools": TOOLS, **fields})


def test_an_agents_history_reaches_the_model_whole(render):
    late = [{"role": "system", "content": "Time is short."}, {"role": "user", "content": "Go on."}]
    prompt = render([*START, *tool_turn('{"city": "Troms\\u00f8"}', '{"city": "Oslo"}'), *late])
    for text in ("Be brief.", "Prefer trains.", "Reserves seats.", "Tromsø", "Oslo", "Ticket 0.", "Ticket 1."):
        assert prompt.count(text) == 1
    assert prompt.index("Ticket 1.") < prompt.index("Time is short.") < prompt.index("Go on.")


def test_unusable_arguments_do_not_end_the_chat(render):
    prompt = render([*START, *tool_turn("", None, "null", "[1]", "not JSON", '{"city": "Berg', {"city": "Voss"})])
    for text in ("Berg", "Voss", "Ticket 6."):
        assert text in prompt


def test_the_next_turns_prompt_begins_with_this_one(render):
    messages = [*START, *tool_turn('{"city": "Oslo"}', "{}")]
    later = [{"role": "assistant", "content": "Done."}, {"role": "developer", "content": "Now hurry."}, START[-1]]
    assert render([*messages, *later]).startswith(render(messages, add_generation_prompt=False))


def test_a_final_message_can_be_continued(render):
    prompt = render([*START, {"role": "assistant", "content": "First I"}], continue_final_message=True)
    assert prompt.endswith("[assistant]First I")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_under_either_name(with_template, field):
    messages = [*START, *tool_turn("{}", **{field: "Trains first."})]
    assert "<think>Trains first.</think>" in with_template(templates.REASONING).render(chat={"messages": messages})
