"""How the fields of chats and completions reach the tokenizer, and the usage that comes back. No model runs."""

import pytest

from tests.gateway.http.routes.examples import ADD_FUNCTION, CHAT, SCHEMA
from tests.gateway.http.serving import events_of, in_event_loop, serve
from tokenbus_common.protocol.output import OutputExtras
from tokenbus_common.protocol.request import StructuredOutputs
from tokenbus_gateway.output import OutputChunk, Usage

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": ADD_FUNCTION}]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"reasoning_effort": "none"}, "none"),
        ({"reasoning": {"effort": "high"}}, "high"),
        ({"reasoning": {"enabled": False}}, "none"),
        ({"reasoning": {"enabled": True}}, "medium"),
    ],
)
@in_event_loop
async def test_the_effort_has_two_spellings(fields, effort):
    async with serve() as frontend:
        request, ignored = await frontend.converted(PATH, {"messages": CHAT, **fields})
    assert (request.chat.reasoning_effort, ignored) == (effort, set())


@pytest.mark.parametrize(("name", "value"), [("json", SCHEMA), ("json", "{}"), ("regex", ""), ("choice", ["a", "b"])])
@in_event_loop
async def test_a_guided_field_is_a_structured_output(name, value):
    async with serve() as frontend:
        for path, body in ((PATH, {"messages": CHAT}), ("/v1/completions", {"prompt": "a"})):
            request, _ = await frontend.converted(path, {**body, f"guided_{name}": value})
            assert request.sampling.structured_outputs == StructuredOutputs.model_validate({name: value})


@pytest.mark.parametrize("strict", [False, True])
@in_event_loop
async def test_a_response_format_rules_a_chats_content_and_all_of_a_completion(strict):
    response_format = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA, "strict": strict}}
    async with serve() as frontend:
        chat, _ = await frontend.converted(PATH, {"messages": CHAT, "response_format": response_format})
        completion, _ = await frontend.converted("/v1/completions", {"prompt": "a", "response_format": response_format})
    expected = StructuredOutputs(json=SCHEMA, strict=strict)
    assert (chat.chat.response_format, chat.sampling.structured_outputs) == (expected, None)
    assert completion.sampling.structured_outputs == expected


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "function": {"name": "add"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "add"}}]},
        },
    ],
)
@in_event_loop
async def test_no_part_of_a_tool_choice_counts_as_ignored(tool_choice):
    async with serve() as frontend:
        request, ignored = await frontend.converted(
            PATH, {"messages": CHAT, "tools": TOOLS, "tool_choice": tool_choice}
        )
    assert (request.chat.tool_choice.model_dump(), ignored) == (tool_choice, set())


@in_event_loop
async def test_tokenize_renders_the_same_chat():
    body = {
        "messages": [*CHAT, {"role": "assistant", "content": "It is", "reasoning": "Easy."}],
        "tools": TOOLS,
        "tool_choice": "none",
        "reasoning_effort": "low",
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    async with serve() as frontend:
        generated, _ = await frontend.converted(PATH, body)
        tokenized, _ = await frontend.converted("/tokenize", body)
    assert generated.chat.model_dump(exclude_defaults=True).keys() == body.keys()
    assert tokenized.chat == generated.chat


@in_event_loop
async def test_continuous_usage_counts_up_to_the_final_usage():
    chunks = [
        OutputChunk(num_prompt_tokens=20),
        OutputChunk("", [1], OutputExtras(reasoning="Hm")),
        OutputChunk("5", [2]),
        OutputChunk("", [3], finish_reason="stop", usage=Usage(20, 3, cached_tokens=16, reasoning_tokens=1)),
    ]
    body = {"messages": CHAT, "stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    async with serve(finishes=False) as frontend:
        usages = [event["usage"] for event in events_of(await frontend.answered_with(PATH, body, chunks))]
    assert [usage["total_tokens"] for usage in usages] == [20, 21, 22, 23, 23]
    assert [usage["completion_tokens_details"]["reasoning_tokens"] for usage in usages] == [0, 1, 1, 1, 1]
    assert usages[-1]["prompt_tokens_details"] == {"cached_tokens": 16}


@in_event_loop
async def test_continuous_usage_counts_a_prompt_once_for_all_choices():
    body = {"prompt": "a", "n": 3, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    async with serve() as frontend:
        usages = [event["usage"] for event in events_of(await frontend.http.post("/v1/completions", json=body))]
    assert [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages] == [(1, 1), (1, 2), (1, 3)]
