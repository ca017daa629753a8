import pytest

from tests.tokenizer.chat import templates

TOOLS = [{"function": {"name": "book", "description": "Reserves seats.", "parameters": {}}}]
TEMPLATES = templates.BY_FORMAT | {
    "no tools": templates.NO_TOOLS,
    "lists tools": templates.LISTS_TOOLS,
    "alternating": templates.ALTERNATING,
    "reasoning": templates.REASONING,
    "needs a query": templates.NEEDS_QUERY,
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


def test_reasoning_goes_into_the_field_that_the_template_reads(with_template):
    messages = [*START, *tool_turn("{}", content="One moment.", reasoning_content="Trains first.")]
    prompt = with_template(templates.CHANNELS).render(chat={"messages": messages})
    assert "<|channel|>analysis<|message|>Trains first.\n\nOne moment.<|end|> to=functions.book" in prompt


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            {"content": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."},
            {"content": "Yes.", "reasoning": "Hm."},
        ),
        (
            {"content": '<|channel|>analysis<|message|>Hm.<|end|> to=functions.book<|message|>{"city": "Oslo"}'},
            tool_turn('{"city": "Oslo"}', reasoning="Hm.")[0],
        ),
        (
            {"content": "Yes.", "reasoning": "<|channel|>analysis<|message|>Hm."},
            {"content": "Yes.", "reasoning": "Hm."},
        ),
        ({"content": "Write <|channel|>final<|message|>first."}, {"content": "Write first."}),
    ],
    ids=["an answer", "a call", "in the reasoning", "in mid-text"],
)
def test_a_message_with_channel_tags_is_taken_apart(with_template, sent, meant):
    def render(fields):
        messages = [*START, {"role": "assistant", **fields}, START[-1]]
        return with_template(templates.CHANNELS).render(chat={"messages": messages})

    assert render(sent) == render(meant)


def test_the_only_message_of_the_users_may_be_written_as_a_result(render):
    assert "Ticket 0." in render([{"role": "user", "content": "<tool_response>\nTicket 0.\n</tool_response>"}])


@pytest.mark.parametrize("are_calls_split", [False, True])
def test_results_that_come_out_of_order_are_put_in_the_order_of_their_calls(render, are_calls_split):
    message, *results = tool_turn('{"city": "Oslo"}', '{"city": "Voss"}')
    split = [{**message, "tool_calls": [call]} for call in message["tool_calls"]]
    sent = [*START, *(split if are_calls_split else [message]), *reversed(results)]
    assert render(sent) == render([*START, message, *results])


@pytest.mark.parametrize("call_id", [None, "unknown"])
def test_a_result_with_no_usable_id_is_named_after_the_call_in_its_place(with_template, call_id):
    named = "{% if m.role == 'tool' %}{{ m.name + ': ' }}{% endif %}{{ m.content }}"
    driver = with_template(templates.BY_FORMAT["hermes"].replace("{{ m.content }}", named))
    message, *results = tool_turn("{}", "{}")
    message["tool_calls"][1]["function"]["name"] = "pay"
    messages = [*START, message, *({**result, "tool_call_id": call_id} for result in results)]
    assert "book: Ticket 0.[tool]pay: Ticket 1." in driver.render(chat={"messages": messages})


def test_a_template_that_puts_the_tools_before_the_users_message_gets_one(with_template):
    template = "{% if messages[-1].role == 'user' %}{{ tools | tojson }}{% endif %}" + templates.NO_TOOLS
    assert "Reserves seats." in with_template(template).render(chat={"messages": START[:1], "tools": TOOLS})


@pytest.mark.parametrize(("text", "is_open"), [("<think>Trains", True), ("<think>Trains.</think>First I", False)])
def test_a_final_message_is_continued_with_its_reasoning(with_template, text, is_open):
    driver = with_template(templates.REASONING.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}"))
    chat = {"messages": [*START, {"role": "assistant", "content": text}], "continue_final_message": True}
    assert driver.render(chat=chat).endswith(f"Book two trips.[assistant]{text}")
    assert driver.process(chat=chat).parser_config.starts_in_reasoning == is_open
