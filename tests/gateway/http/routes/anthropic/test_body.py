"""What a request to /v1/messages becomes, and what is refused."""

import json

import pytest

from tests.gateway.http.routes.examples import CHAT, SCHEMA
from tests.gateway.http.serving import in_event_loop, serve
from tokenbus_common.protocol.request import Chat
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.routes.anthropic.body import MessagesBody

ADD_TOOL = {"name": "add", "input_schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def chat_of(**fields):
    return MessagesBody.model_validate({"messages": CHAT, **fields}).to_request().chat


def test_a_history_becomes_the_chat_that_an_openai_client_would_send():
    uses = [{"type": "tool_use", "id": name, "name": "add", "input": {"a": "ø"}} for name in ("one", "two")]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "2 and 3"}}
    messages = [
        user(document),
        {"role": "user", "content": "Add them."},
        assistant({"type": "thinking", "thinking": "Hm.", "signature": "s"}, text("Adding."), *uses),
        user(text("Go on."), result("one", [text("5"), {"type": "tool_reference", "tool_name": "add"}])),
        user(result("two", "no such number", is_error=True)),
        {"role": "system", "content": "Be quick."},
    ]
    calls = [{"id": name, "function": {"name": "add", "arguments": '{"a": "ø"}'}} for name in ("one", "two")]
    expected = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Notes\n2 and 3\nAdd them."},
        {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "one", "content": "5\nadd"},
        {"role": "tool", "tool_call_id": "two", "content": "Error: no such number"},
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Be quick."},
    ]
    chat = chat_of(system=[text("Be brief."), text("Be kind.")], messages=messages)
    assert chat.messages == Chat(messages=expected).messages


@pytest.mark.parametrize(("prefill", "num_messages", "is_continued"), [("It is", 2, True), ("", 1, False)])
def test_a_final_assistant_message_is_continued(prefill, num_messages, is_continued):
    chat = chat_of(messages=[*CHAT, {"role": "assistant", "content": prefill}])
    assert (len(chat.messages), chat.continue_final_message) == (num_messages, is_continued)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, {"reasoning_effort": "medium"}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {"reasoning_effort": "none"}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": None}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required", "parallel_tool_calls": True}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "tool", "name": "add"}}, {"tool_choice": {"function": {"name": "add"}}}),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"parallel_tool_calls": False}),
        ({"output_format": {"type": "json_schema", "schema": SCHEMA}}, {"response_format": {"json": SCHEMA}}),
        (
            {"tools": [{"name": "f", "input_schema": {}, "description": "F.", "input_examples": [{"a": 1}]}]},
            {"tools": [{"function": {"name": "f", "parameters": {}, "description": 'F.\nExample inputs: [{"a": 1}]'}}]},
        ),
    ],
)
def test_options_become_the_chats(fields, expected):
    assert chat_of(**fields).model_dump(include=set(expected)) == Chat(messages=CHAT, **expected).model_dump(
        include=set(expected)
    )


def test_only_the_given_sampling_fields_are_set():
    body = MessagesBody.model_validate({"messages": CHAT, "max_tokens": 9, "stop_sequences": ["."], "top_k": 3})
    assert body.to_request().sampling.model_dump(exclude_unset=True) == {"max_tokens": 9, "stop": ["."], "top_k": 3}


@in_event_loop
async def test_a_request_as_claude_code_sends_it():
    cached = {"cache_control": {"type": "ephemeral"}}
    read_schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **SCHEMA}
    body = {
        "model": "first",
        "system": [text("x-anthropic-billing-header: cc_version=1.abc; cc_entrypoint=cli;"), text("Code.", **cached)],
        "messages": [
            user(text("<system-reminder>A fact.</system-reminder>"), text("Hello", **cached)),
            {"role": "system", "content": "The folder is empty."},
        ],
        "tools": [
            {"name": "Read", "description": "Reads a file.", "input_schema": read_schema},
            {"name": f"mcp__{'long_' * 15}__find", "input_schema": SCHEMA, "defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    async with serve(settings=GatewaySettings(api_key=["key"])) as frontend:
        response = await frontend.http.post("/v1/messages?beta=true", json=body, headers={"x-api-key": "key"})
    assert response.text.endswith('event: message_stop\ndata: {"type":"message_stop"}\n\n')
    assert set(response.headers["x-tokenbus-ignored"].split(", ")) == {
        "cache_control",
        "context_management",
        "defer_loading",
        "display",
        "metadata",
        "web_search_20250305",
        "x-anthropic-billing-header",
    }
    (request,) = frontend.table.tokenizer_inputs
    assert request.model == "first"
    assert [message.role for message in request.chat.messages] == ["system", "user", "system"]
    assert request.chat.messages[0].content == "Code."
    assert [tool.function.name for tool in request.chat.tools] == [tool["name"] for tool in body["tools"][:2]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user(IMAGE)]}, "takes only text, and the request has an image"),
        ({"messages": [user(result("1", [{"type": "video"}]))]}, "messages.0.content.0.content.0: its type must be"),
        ({"messages": [{"role": "tool", "content": "5"}]}, "messages.0: "),
        ({"messages": [{"role": "system", "content": ""}]}, "messages: they are all empty"),
        ({"messages": [user(result("1", [0.5] * 9000))] * 2}, "18002 content blocks; the limit is 16384"),
        ({"messages": [assistant({"type": "tool_use", "id": "1", "name": "f", "input": {"a": "\ud800"}})]}, "surrog"),
        ({"tools": [{"name": "add"}]}, "tools.0.input_schema: "),
        ({"tools": [{"type": 5}]}, "tools.0.type: "),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: the type tool, and no other, needs a name"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences: "),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: this field is not supported"),
        ({"logprobs": 1}, "logprobs: "),
    ],
)
@in_event_loop
async def test_a_refusal_names_its_cause(fields, cause):
    async with serve() as frontend:
        content = json.dumps({"messages": CHAT, **fields})
        response = await frontend.http.post(
            "/v1/messages", content=content, headers={"content-type": "application/json"}
        )
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert cause in response.json()["error"]["message"]


@in_event_loop
async def test_strict_fields_refuses_a_built_in_tool():
    async with serve(settings=GatewaySettings(strict_fields=True)) as frontend:
        body = {"messages": CHAT, "tools": [ADD_TOOL, {"type": "bash_20250124", "name": "bash"}]}
        response = await frontend.http.post("/v1/messages", json=body)
    assert response.json()["error"]["message"] == "tools.1: only custom tools are supported"
