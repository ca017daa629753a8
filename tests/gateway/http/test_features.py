"""The OpenAI and TGI routes through their own clients, and the same features through the SDK."""

import json
import re

import jsonschema
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.models import transformers_logits
from tests.servers import REAL_MODEL
from tokenbus import Client

CHAT = [{"role": "user", "content": "Add 2 and 3."}]
NUMBERS = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {
    "type": "object",
    "properties": {"a": NUMBERS, "b": NUMBERS},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
PROMPT = "The quick brown fox jumps over the lazy dog. " * 30  # more than one step


@pytest.fixture
def sdk(real_server):
    with Client(real_server.sdk) as client:
        yield client


def test_log_probabilities_of_prompt_and_reply_are_those_of_transformers(real_server, sdk):
    real_server.choice(PROMPT, max_tokens=1)  # so that it is cached
    choice = real_server.choice(PROMPT, echo=True, logprobs=2, max_tokens=3, seed=0, return_token_ids=True)
    tokens, scores = sdk.tokenize(PROMPT) + choice["token_ids"], choice["logprobs"]
    expected = transformers_logits(REAL_MODEL, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    assert scores["token_logprobs"] == pytest.approx([None, *expected.tolist()], abs=0.05)
    assert choice["text"] == "".join(scores["tokens"]) == sdk.detokenize(tokens)
    assert all(choice["text"].startswith(*each) for each in zip(scores["tokens"], scores["text_offset"], strict=True))
    reply = sdk.generate(PROMPT, echo=True, logprobs=2, max_tokens=0)
    assert [each.logprob for each in reply.prompt_logprobs] == scores["token_logprobs"][:-3]
    assert (reply.echo, reply.token_ids, reply.usage.completion_tokens) == (PROMPT, [], 0)


def test_chat_log_probabilities_have_the_bytes_of_the_text(openai_client):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 6, "seed": 0}
    (choice,) = openai_client.chat.completions.create(model=REAL_MODEL, messages=CHAT, **fields).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_choices_of_several_prompts_come_in_order_streamed_or_not(real_server, sdk):
    fields = {"n": 2, "seed": 5, "max_tokens": 5, "ignore_eos": True}
    whole, streamed = real_server.post(["One", "Two words"], **fields).json(), [""] * 4
    for event in real_server.events(["One", "Two words"], **fields):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert [choice["text"] for choice in whole["choices"]] == streamed
    assert [reply.text for reply in sdk.batch(["One", "Two words"], **fields)] == streamed
    assert (len(set(streamed)), whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (4, 3, 20)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"json": SCHEMA}, r'\{"a": \d, "b": \d\}'),
        ({"json": json.dumps(SCHEMA)}, r'\{"a": \d, "b": \d\}'),
        ({"regex": r"[0-9]{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"choice": ['say "é"', "a\\b"]}, r'say "é"|a\\b'),
    ],
)
def test_a_structure_holds_even_when_hot(sdk, structure, pattern):
    for reply in sdk.batch([CHAT], n=3, structured_outputs=structure, temperature=3, max_tokens=60, seed=0):
        assert (bool(re.fullmatch(pattern, reply.text)), reply.finish_reason) == (True, "stop")


def test_a_required_call_is_the_same_on_every_route(openai_client, sdk):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    chat = {"model": REAL_MODEL, "messages": CHAT, "tools": TOOLS, **fields}
    (choice,) = openai_client.chat.completions.create(**chat).choices
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    with openai_client.chat.completions.stream(**chat) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    assert sdk.chat(CHAT, tools=TOOLS, **fields).tool_calls[0].arguments == call.function.arguments

    tools = [{"type": "function", **TOOLS[0]["function"]}]
    with openai_client.responses.stream(model=REAL_MODEL, input=CHAT, tools=tools, **fields) as stream:
        (item,) = stream.get_final_response().output
    assert (item.name, item.arguments) == ("add", call.function.arguments)
    history = [*CHAT, item, {"type": "function_call_output", "call_id": item.call_id, "output": "5"}]
    assert openai_client.responses.create(
        model=REAL_MODEL, input=history, max_output_tokens=4, temperature=0
    ).output_text


def test_a_response_that_is_cut_off_says_so(openai_client):
    fields = {"model": REAL_MODEL, "input": "Tell a story.", "instructions": "Be long.", "max_output_tokens": 5}
    *events, last = openai_client.responses.create(**fields, temperature=0, stream=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (last.type, last.response.usage.output_tokens) == ("response.incomplete", 5)
    assert last.response.output_text == openai_client.responses.create(**fields, temperature=0).output_text


def test_the_tgi_routes(real_server):
    client = InferenceClient(real_server.url)
    reply = client.text_generation("1, 2, 3,", stop=["5"], details=True, decoder_input_details=True, top_n_tokens=2)
    assert (reply.generated_text, reply.details.finish_reason) == (" 4, 5", "stop_sequence")
    assert ("".join(token.text for token in reply.details.prefill), len(reply.details.top_tokens[0])) == ("1, 2, 3,", 2)
    *_, last = client.text_generation("a", grammar={"type": "regex", "value": "yes|no"}, stream=True, details=True)
    assert (last.generated_text in ("yes", "no"), last.token.special, last.details.finish_reason) == (
        True,
        True,
        "eos_token",
    )
    assert client.chat_completion(CHAT, max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(ValidationError, match="typical_p"):
        client.text_generation("a", typical_p=0.5)
    body = {"inputs": "x 1, 2,", "parameters": {"max_new_tokens": 2, "return_full_text": True, "truncate": 5}}
    assert real_server.http.post("/generate", json=body).json() == {"generated_text": "x 1, 2, 3"}
    assert real_server.http.get("/info").json()["max_total_tokens"] == 8192


def test_embeddings_are_the_mean_of_the_encoders_states(processes):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "Rain fell all day. " * 40, "A dog barks."] * 8
    server = processes.gateway("serve", name, "--device", "cpu").ready()
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    data = server.http.post("/v1/embeddings", json={"input": texts}).json()["data"]
    with Client(server.sdk) as client, torch.no_grad():
        for text, entry, vector in zip(texts, data, client.embed(texts), strict=True):
            mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
            assert entry["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
            assert vector == pytest.approx(entry["embedding"], abs=1e-4)
    assert "the limit is 256" in server.http.post("/v1/embeddings", json={"input": "word " * 300}).text
    assert "embeddings, not text" in server.post("Hello").text
