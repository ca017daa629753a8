"""Namespaces, custom tools and reasoning on /v1/responses, on the way in and on the way out. No model runs."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.gateway.http.routes.examples import ADD_FUNCTION, CHAT
from tests.gateway.http.serving import events_of, in_event_loop, serve
from tokenbus_common.protocol.output import OutputExtras, ToolCallDelta
from tokenbus_gateway.http.routes.openai.custom_input import CustomInputDecoder
from tokenbus_gateway.output import OutputChunk, Usage

PATH = "/v1/responses"
ADD = {"type": "function", **ADD_FUNCTION}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
MATH = {"type": "namespace", "name": "math", "description": "Sums.", "tools": [ADD, PATCH]}
TEXT = 'say "é" \\n\n\t😀/'


def call_chunks(index, name, arguments):
    """One character to a token."""
    deltas = [ToolCallDelta(index=index, id=f"call{index}", name=name)]
    deltas += [ToolCallDelta(index=index, arguments=character) for character in arguments]
    return [OutputChunk("", [1], OutputExtras(calls=[delta])) for delta in deltas]


REPLY = [
    OutputChunk(),
    OutputChunk("", [1], OutputExtras(reasoning="Hm")),
    OutputChunk("First. ", [1]),
    *call_chunks(0, "math__add", '{"a": 2}'),
    *call_chunks(1, "patch", json.dumps({"input": TEXT})),
    *call_chunks(2, "math__patch", '{"input": "b"}'),
    OutputChunk("Then", [1], finish_reason="tool_calls", usage=Usage(1, 1, 0)),
]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@in_event_loop
async def test_calls_come_back_as_the_client_declared_them_and_return_as_the_model_wrote_them(stream):
    body = {"input": CHAT, "tools": [MATH, PATCH], "stream": stream}
    async with serve(finishes=False) as frontend:
        response = await frontend.answered_with(PATH, body, REPLY)
    if stream:
        events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(response))
        deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
        assert deltas == [*TEXT, "b"]
    items = (events[-1].response if stream else Response.model_validate(response.json())).output
    calls = items[2:5]
    assert [(call.type, call.namespace, call.name) for call in calls] == [
        ("function_call", "math", "add"),
        ("custom_tool_call", None, "patch"),
        ("custom_tool_call", "math", "patch"),
    ]
    assert [calls[0].arguments, calls[1].input, calls[2].input] == ['{"a": 2}', TEXT, "b"]

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"} for call in calls]
    history = [*CHAT, *(item.model_dump() for item in items), *results]
    async with serve() as frontend:
        request, ignored = await frontend.converted(PATH, {**body, "input": history})
    _, reply, *tool_messages = request.chat.messages
    assert (reply.reasoning_content, reply.content) == ("Hm", "First. Then")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls] == [
        ("math__add", {"a": 2}),
        ("patch", {"input": TEXT}),
        ("math__patch", {"input": "b"}),
    ]
    assert [message.tool_call_id for message in tool_messages] == ["call0", "call1", "call2"]
    assert ignored == set()


@in_event_loop
async def test_the_model_sees_plain_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    added = {"type": "additional_tools", "role": "developer", "tools": [{**PATCH, "format": grammar}]}
    async with serve() as frontend:
        request, _ = await frontend.converted(PATH, {"input": [added, *CHAT], "tools": [MATH, {"type": "mcp"}]})
    functions = [tool.function for tool in request.chat.tools]
    assert [function.name for function in functions] == ["math__add", "math__patch", "patch"]
    assert ["Sums." in function.description for function in functions] == [True, False, False]
    assert functions[0].parameters == ADD["parameters"]
    assert 'start: "a"' in functions[2].parameters["properties"]["input"]["description"]
    assert len(request.chat.messages) == 1


@in_event_loop
async def test_two_tools_may_not_become_one_function():
    async with serve() as frontend:
        response = await frontend.http.post(PATH, json={"input": "a", "tools": [MATH, {**ADD, "name": "math__add"}]})
    assert response.status_code == 400
    assert response.json()["error"]["message"] == "tools: two different tools have the name math__add"


@in_event_loop
async def test_a_tool_choice_names_tools_and_namespaces():
    body = {"input": "a", "tools": [MATH, PATCH, ADD]}
    entries = [{"type": "namespace", "name": "math"}, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    allowed_choice = {"type": "allowed_tools", "mode": "required", "tools": entries}
    named_choice = {"type": "function", "namespace": "math", "name": "add"}
    async with serve() as frontend:
        allowed, _ = await frontend.converted(PATH, {**body, "tool_choice": allowed_choice})
        named, _ = await frontend.converted(PATH, {**body, "tool_choice": named_choice})
    allowed_tools = allowed.chat.tool_choice.allowed_tools
    assert [tool.function.name for tool in allowed_tools.tools] == ["math__add", "math__patch", "patch"]
    assert allowed_tools.mode == "required"
    assert named.chat.tool_choice.function.name == "math__add"


@in_event_loop
async def test_reasoning_joins_the_reply_that_follows_it():
    items = [
        *CHAT,
        {"role": "assistant", "content": "Wait."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Easy."}]},
        {"role": "assistant", "content": "5"},
        {"type": "reasoning", "summary": [], "encrypted_content": "c2VjcmV0"},
        {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Again."}]},
    ]
    async with serve() as frontend:
        request, ignored = await frontend.converted(PATH, {"input": items})
    assert [(message.role, message.reasoning_content, message.content) for message in request.chat.messages[1:]] == [
        ("assistant", None, "Wait."),
        ("assistant", "Easy.", "5"),
        ("user", None, "From /root:\nAgain."),
    ]
    assert ignored == {"encrypted_content"}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": TEXT}, ensure_ascii=False), TEXT),
        (json.dumps({"input": TEXT, "more": "x"}, indent=2), TEXT),
        (json.dumps({"more": "x", "input": TEXT}), TEXT),
        ('{"input": "cut off', "cut off"),
        ('{"input": "two\nlines"}', "two\nlines"),
        ('{"input": "a\\qb"}', 'a\\qb"}'),
        ('{"patch": "a"}', '{"patch": "a"}'),
        ("", ""),
    ],
)
@pytest.mark.parametrize("piece_length", [1, 5, 1000])
def test_a_custom_tools_text_is_the_same_however_it_is_split(arguments, text, piece_length):
    decoder = CustomInputDecoder()
    pieces = [decoder.feed(arguments[start : start + piece_length]) for start in range(0, len(arguments), piece_length)]
    assert "".join(pieces) + decoder.finish() == text
