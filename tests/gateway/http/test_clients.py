"""A request in the shape of each common client of OpenAI's API is served, and loses nothing that the model needs."""

import json

import pytest

from tests.gateway.http.serving import events_of, in_event_loop, serve

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"

QUESTION = "When does the ferry leave Bergen?"
THOUGHT = "The timetable will know."
ARGUMENTS = '{"port": "Bergen"}'
RESULT = "At noon."
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
CLOSED_PARAMETERS = {**PARAMETERS, "additionalProperties": False}
FUNCTION = {"name": "timetable", "description": "Looks up departures.", "parameters": PARAMETERS}
STRICT_FUNCTION = {**FUNCTION, "parameters": CLOSED_PARAMETERS, "strict": True}
OUTPUT_TYPE = {"name": "final_output", "strict": True, "schema": {"title": "Departure", **CLOSED_PARAMETERS}}

USER = {"role": "user", "content": QUESTION}
CALLS = [{"id": "a1b2c3d4e", "type": "function", "function": {"name": "timetable", "arguments": ARGUMENTS}}]
RESULT_MESSAGE = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": RESULT}
REASONING_ITEM = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]}
CALL_ITEM = {"type": "function_call", "call_id": "a1b2c3d4e", "name": "timetable", "arguments": ARGUMENTS}
RESULT_ITEM = {"type": "function_call_output", "call_id": "a1b2c3d4e", "output": RESULT}


def message_item(role, text, part_type="input_text"):
    return {"type": "message", "role": role, "content": [{"type": part_type, "text": text}]}


CODEX = {
    "instructions": "You are a coding agent.",
    "input": [
        message_item("developer", "The sandbox is read-only."),
        message_item("developer", "These skills exist."),
        message_item("user", QUESTION),
        {**REASONING_ITEM, "encrypted_content": None},
        {**message_item("assistant", "I will look.", "output_text"), "phase": "commentary"},
        {**CALL_ITEM, "namespace": "mcp__ferries__"},
        RESULT_ITEM,
    ],
    "tools": [
        {
            "type": "namespace",
            "name": "mcp__ferries__",
            "description": "The ferry line's server.",
            "tools": [{"type": "function", **FUNCTION, "strict": False}],
        },
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"summary": "auto"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "stream": True,
    "prompt_cache_key": "thread-1",
    "client_metadata": {"turn_id": "1"},
}
CODEX_IGNORED = {
    "phase",
    "format",
    "web_search",
    "summary",
    "verbosity",
    "store",
    "prompt_cache_key",
    "client_metadata",
}

ZOD_PARAMETERS = {"$schema": "https://json-schema.org/draft/2020-12/schema", **CLOSED_PARAMETERS}
OPENCODE = {
    "max_tokens": 32000,
    "messages": [
        {"role": "system", "content": "You are a coding agent."},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": CALLS},
        RESULT_MESSAGE,
    ],
    "tools": [{"type": "function", "function": {**FUNCTION, "parameters": ZOD_PARAMETERS}}],
    "tool_choice": "auto",
    "stream": True,
    "stream_options": {"include_usage": True},
}

LITELLM = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}]},
        {
            "role": "assistant",
            "content": None,
            "function_call": None,
            "reasoning_content": THOUGHT,
            "tool_calls": [{**CALLS[0], "index": 0}],
            "provider_specific_fields": {"refusal": None, "reasoning": THOUGHT},
        },
        {**RESULT_MESSAGE, "name": "timetable"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "reasoning_effort": "low",
}

LANGCHAIN = {
    "messages": [USER, {"content": None, "role": "assistant", "tool_calls": CALLS}, RESULT_MESSAGE],
    "tools": [{"type": "function", "function": {**FUNCTION, "parameters": dict(sorted(PARAMETERS.items()))}}],
    "max_completion_tokens": 100,
    "stream": False,
}
LANGCHAIN_RESPONSES = {
    "input": [
        {**USER, "type": "message"},
        {"id": "item_0", "type": "reasoning", "summary": [], "content": [], "status": "in_progress"},
        {**CALL_ITEM, "id": "item_1"},
        RESULT_ITEM,
    ],
    "tools": [{"type": "function", **FUNCTION, "strict": False}],
    "stream": True,
}

PYDANTIC_AI = {
    "messages": [
        USER,
        {"role": "assistant", "reasoning": THOUGHT, "content": None, "tool_calls": CALLS},
        RESULT_MESSAGE,
    ],
    "tools": [{"type": "function", "function": STRICT_FUNCTION}],
    "tool_choice": "auto",
    "stream": True,
    "stream_options": {"include_usage": True},
}

OPENAI_AGENTS = {
    "input": [
        USER,
        {**REASONING_ITEM, "id": "item_0", "status": "completed"},
        {**CALL_ITEM, "id": "item_1", "status": "completed"},
        RESULT_ITEM,
    ],
    "include": [],
    "tools": [{"type": "function", **STRICT_FUNCTION}],
    "text": {"format": {"type": "json_schema", **OUTPUT_TYPE}},
}

GUIDELLM = {
    "messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}],
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "max_completion_tokens": 128,
    "stop": None,
    "ignore_eos": True,
}


@pytest.mark.parametrize(
    ("path", "body", "thought", "ignored_names"),
    [
        pytest.param(RESPONSES, CODEX, THOUGHT, CODEX_IGNORED, id="codex"),
        pytest.param(CHAT, OPENCODE, THOUGHT, set(), id="opencode"),
        pytest.param(CHAT, LITELLM, THOUGHT, {"cache_control", "provider_specific_fields"}, id="litellm"),
        pytest.param(CHAT, LANGCHAIN, None, set(), id="langchain"),
        pytest.param(RESPONSES, LANGCHAIN_RESPONSES, None, set(), id="langchain-responses"),
        pytest.param(CHAT, PYDANTIC_AI, THOUGHT, set(), id="pydantic-ai"),
        pytest.param(RESPONSES, OPENAI_AGENTS, THOUGHT, set(), id="openai-agents"),
    ],
)
@in_event_loop
async def test_the_second_turn_of_a_tool_loop(path, body, thought, ignored_names):
    async with serve() as frontend:
        request, ignored = await frontend.converted(path, body)
    *_, question, reply, result = request.chat.messages
    (call,) = reply.tool_calls
    assert (question.text, result.text) == (QUESTION, RESULT)
    assert (reply.reasoning_content or reply.reasoning) == thought
    assert (call.function.name, call.id) == (request.chat.tools[0].function.name, result.tool_call_id)
    assert json.loads(call.function.arguments) == {"port": "Bergen"}
    assert ignored == ignored_names


@in_event_loop
async def test_an_output_type_leaves_room_for_a_call():
    async with serve() as frontend:
        request, _ = await frontend.converted(RESPONSES, OPENAI_AGENTS)
    assert request.sampling.structured_outputs is None
    assert request.chat.response_format.json_schema == OUTPUT_TYPE["schema"]
    assert request.chat.response_format.strict


@in_event_loop
async def test_an_agent_may_bring_hundreds_of_tools_with_long_names():
    names = [f"mcp__plugin_travel_ferries_of_the_north_sea__list_departures_from_port_{port}" for port in range(500)]
    tools = [{"type": "function", "function": {**FUNCTION, "name": name}} for name in names]
    async with serve() as frontend:
        request, _ = await frontend.converted(CHAT, {"messages": [USER], "tools": tools})
    assert [tool.function.name for tool in request.chat.tools] == names


@in_event_loop
async def test_guidellm_gets_the_usage_in_every_chunk():
    async with serve() as frontend:
        response = await frontend.http.post(CHAT, json=GUIDELLM)
    assert [event["usage"]["total_tokens"] for event in events_of(response)] == [1, 2, 2]
    assert "x-tokenbus-ignored" not in response.headers
