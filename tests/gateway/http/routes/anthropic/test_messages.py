"""The replies of /v1/messages, as Anthropic's own client reads them."""

import asyncio
from contextlib import asynccontextmanager

import anthropic
import pytest

from tests.gateway.http.routes.examples import CHAT, SCHEMA
from tests.gateway.http.serving import in_event_loop, serve, until
from tests.servers import REAL_MODEL
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.output import OutputExtras, ToolCallDelta
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.output import OutputChunk, Usage

STRICT = {"max_retries": 0, "_strict_response_validation": True}  # Every reply is validated against the client's types.
FIELDS = {"model": "first", "messages": CHAT, "max_tokens": 9}
GREEDY = {"model": REAL_MODEL, "max_tokens": 40, "extra_body": {"temperature": 0}}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@asynccontextmanager
async def client_of(frontend, api_key="key"):
    base_url = f"http://127.0.0.1:{frontend.port}"
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key, **STRICT) as client:
        yield client


async def final_message(client, stream):
    if not stream:
        return await client.messages.create(**FIELDS)
    async with client.messages.stream(**FIELDS) as events:
        return await events.get_final_message()


async def message_from(outputs, stream):
    """What the client makes of a reply that consists of these outputs."""
    async with serve(finishes=False) as frontend, client_of(frontend) as client:
        frontend.table.wake = lambda: None  # the test gives all the output
        message = asyncio.create_task(final_message(client, stream))
        await until(lambda: frontend.table.requests)
        (request,) = frontend.table.requests
        for output in (OutputChunk(num_prompt_tokens=20), *outputs):
            request.listener(output)
        return await message


def token(text="", **extras):
    return OutputChunk(text, [1], OutputExtras(**extras))


def call(index, arguments, name=None):
    return ToolCallDelta(index=index, arguments=arguments, name=name, id=name and f"id{index}")


def end(finish_reason, completion_tokens=5, **fields):
    usage = Usage(prompt_tokens=20, completion_tokens=completion_tokens, cached_tokens=16, reasoning_tokens=2)
    return OutputChunk("", [0], finish_reason=finish_reason, usage=usage, **fields)


@whole_and_streamed
@in_event_loop
async def test_thinking_text_and_calls_each_get_a_block(stream):
    outputs = [
        token(reasoning="H"),
        token(reasoning="m"),
        token("Add"),
        token("ing", calls=[call(0, '{"a"', "add")]),
        token(calls=[call(0, ": 2}"), call(1, "{}", "wait")]),
        end("tool_calls"),
    ]
    message = await message_from(outputs, stream)
    assert [block.model_dump(exclude_none=True) for block in message.content] == [
        {"type": "thinking", "thinking": "Hm", "signature": "unsigned"},
        {"type": "text", "text": "Adding"},
        {"type": "tool_use", "id": "id0", "name": "add", "input": {"a": 2}},
        {"type": "tool_use", "id": "id1", "name": "wait", "input": {}},
    ]
    assert message.stop_reason == "tool_use"
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (4, 16, 5)
    assert usage.output_tokens_details.thinking_tokens == 2


@pytest.mark.parametrize(
    ("last", "stop_reason", "stop_sequence"),
    [
        (end("stop"), "end_turn", None),
        (end("stop", stop_string="."), "stop_sequence", "."),
        (end("length", completion_tokens=9), "max_tokens", None),
        (end("length", completion_tokens=8), "model_context_window_exceeded", None),
    ],
)
@whole_and_streamed
@in_event_loop
async def test_an_empty_reply_has_a_text_block_and_says_why_it_ended(last, stop_reason, stop_sequence, stream):
    message = await message_from([last], stream)
    assert [block.text for block in message.content] == [""]
    assert (message.stop_reason, message.stop_sequence) == (stop_reason, stop_sequence)


@whole_and_streamed
@in_event_loop
async def test_a_call_that_is_cut_off_keeps_its_complete_members(stream):
    message = await message_from([token(calls=[call(0, '{"a": 2, "b": "x', "add")]), end("length", 9)], stream)
    assert (message.content[0].input, message.stop_reason) == ({"a": 2}, "max_tokens")


@whole_and_streamed
@in_event_loop
async def test_an_error_in_mid_reply_reaches_the_client(stream):
    with pytest.raises(anthropic.APIStatusError) as raised:
        await message_from([token("a"), RequestError("no worker", "unavailable")], stream)
    assert raised.value.body == {"type": "error", "error": {"type": "overloaded_error", "message": "no worker"}}


@pytest.mark.parametrize(
    ("path", "key", "model", "status", "error_type"),
    [
        ("/v1/messages", "wrong", "first", 401, "authentication_error"),
        ("/v1/messages/count_tokens", "key", "absent", 404, "not_found_error"),
        ("/v1/messages/batches", "key", "first", 404, "not_found_error"),
    ],
)
@in_event_loop
async def test_errors_have_anthropics_form(path, key, model, status, error_type):
    async with serve(settings=GatewaySettings(api_key=["key"])) as frontend:
        response = await frontend.http.post(path, json={**FIELDS, "model": model}, headers={"x-api-key": key})
    assert response.status_code == status
    assert anthropic.types.ErrorResponse.model_validate(response.json()).error.type == error_type


@pytest.fixture
def messages(real_server):
    with anthropic.Anthropic(base_url=real_server.url, api_key="none", **STRICT) as client:
        yield client.messages


def test_a_reply_is_that_of_the_same_chat(messages, openai_client):
    system = "You add numbers, and you say how you have done it, in as few words as you can find for it."
    chat = [{"role": "system", "content": system}, *CHAT]
    completion = openai_client.chat.completions.create(messages=chat, **GREEDY)
    expected = completion.choices[0].message.content
    stop_sequence = expected[8:11]
    with messages.stream(system=system, messages=CHAT, stop_sequences=[stop_sequence], **GREEDY) as stream:
        opening = next(stream).message.usage.model_copy()
        message = stream.get_final_message()

    assert (message.content[0].text, message.stop_sequence) == (expected.partition(stop_sequence)[0], stop_sequence)
    num_prompt_tokens = completion.usage.prompt_tokens
    assert messages.count_tokens(model=REAL_MODEL, system=system, messages=CHAT).input_tokens == num_prompt_tokens
    assert opening.input_tokens == num_prompt_tokens
    assert message.usage.cache_read_input_tokens >= 16
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == num_prompt_tokens


def test_a_forced_call_and_its_result(messages):
    tools = [{"name": "add", "input_schema": SCHEMA}]
    reply = messages.create(messages=CHAT, tools=tools, tool_choice={"type": "tool", "name": "add"}, **GREEDY)
    (use,) = reply.content
    assert (reply.stop_reason, use.name, set(use.input)) == ("tool_use", "add", {"a", "b"})

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "5"}]}
    answer = messages.create(messages=[*CHAT, reply.to_param(), result], tools=tools, **{**GREEDY, "max_tokens": 2})
    assert answer.usage.cache_read_input_tokens > reply.usage.input_tokens - 16


def test_a_prefill_is_continued(messages):
    chat = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    assert messages.create(messages=chat, **{**GREEDY, "max_tokens": 4}).content[0].text.startswith(" 4")


def test_max_tokens_of_zero_only_fills_the_cache(messages):
    reply = messages.create(messages=CHAT, **{**GREEDY, "max_tokens": 0})
    assert (reply.content[0].text, reply.usage.output_tokens, reply.stop_reason) == ("", 0, "max_tokens")
