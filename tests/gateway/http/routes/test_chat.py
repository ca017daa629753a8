"""/v1/chat/completions with the real model, through OpenAI's client, and the same features through the SDK."""

import json
import re

import jsonschema
import pytest
import torch
import transformers

from tests.gateway.http.routes.examples import ADD_FUNCTION, CHAT, SCHEMA
from tests.servers import REAL_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_greedy_reply_matches_transformers(openai_client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    num_prompt_tokens = inputs["input_ids"].shape[1]
    expected_ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, num_prompt_tokens:]

    reply = openai_client.chat.completions.create(
        model=REAL_MODEL, messages=QUESTION, temperature=0, max_completion_tokens=8
    )
    assert reply.choices[0].message.content == tokenizer.decode(expected_ids, skip_special_tokens=True)
    assert reply.usage.prompt_tokens == num_prompt_tokens
    assert reply.usage.completion_tokens == len(expected_ids)


def test_a_streamed_reply_matches_the_whole_reply(openai_client):
    fields = {"model": openai_client.models.list().data[0].id, "messages": QUESTION, "seed": 3, "max_tokens": 30}
    whole = openai_client.chat.completions.create(**fields)
    *chunks, last = openai_client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    num_cached_blocks = (last.usage.prompt_tokens - 1) // 16
    assert last.usage.prompt_tokens_details.cached_tokens == num_cached_blocks * 16


def test_logprobs_have_the_bytes_of_the_text(openai_client):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 6, "seed": 0}
    (choice,) = openai_client.chat.completions.create(model=REAL_MODEL, messages=CHAT, **fields).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


@pytest.mark.parametrize(
    ("structured_outputs", "pattern"),
    [
        ({"json": SCHEMA}, r'\{"a": \d, "b": \d\}'),
        ({"json": json.dumps(SCHEMA)}, r'\{"a": \d, "b": \d\}'),
        ({"regex": r"[0-9]{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"choice": ['say "é"', "a\\b"]}, r'say "é"|a\\b'),
    ],
)
def test_structured_outputs_hold_at_a_high_temperature(sdk, structured_outputs, pattern):
    for reply in sdk.batch([CHAT], n=3, structured_outputs=structured_outputs, temperature=3, max_tokens=60, seed=0):
        assert re.fullmatch(pattern, reply.text)
        assert reply.finish_reason == "stop"


def test_a_required_tool_call_is_the_same_on_every_route(openai_client, sdk):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    chat_tools = [{"type": "function", "function": ADD_FUNCTION}]
    chat_fields = {"model": REAL_MODEL, "messages": CHAT, "tools": chat_tools, **fields}
    (choice,) = openai_client.chat.completions.create(**chat_fields).choices
    (call,) = choice.message.tool_calls
    arguments = call.function.arguments
    jsonschema.validate(json.loads(arguments), SCHEMA)
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None

    with openai_client.chat.completions.stream(**chat_fields) as stream:
        streamed_message = stream.get_final_completion().choices[0].message
    assert streamed_message.tool_calls[0].function.arguments == arguments

    assert sdk.chat(CHAT, tools=chat_tools, **fields).tool_calls[0].arguments == arguments

    responses_tools = [{"type": "function", **ADD_FUNCTION}]
    with openai_client.responses.stream(model=REAL_MODEL, input=CHAT, tools=responses_tools, **fields) as stream:
        (item,) = stream.get_final_response().output
    assert item.name == "add"
    assert item.arguments == arguments
    history = [*CHAT, item, {"type": "function_call_output", "call_id": item.call_id, "output": "5"}]
    follow_up = openai_client.responses.create(model=REAL_MODEL, input=history, max_output_tokens=4, temperature=0)
    assert follow_up.output_text
