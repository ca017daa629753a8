"""/v1/completions with the real model, and the same features through the SDK."""

import json
import socket

import pytest

from tests.models import transformers_logits
from tests.servers import REAL_MODEL, at_once, until

LONG_PROMPT = "The quick brown fox jumps over the lazy dog. " * 30  # its prefill takes more than one step


def test_logprobs_of_prompt_and_reply_match_transformers(real_server, sdk):
    real_server.choice(LONG_PROMPT, max_tokens=1)  # puts the prompt in the prefix cache
    choice = real_server.choice(LONG_PROMPT, echo=True, logprobs=2, max_tokens=3, seed=0, return_token_ids=True)
    token_ids = sdk.tokenize(LONG_PROMPT) + choice["token_ids"]
    logprobs = choice["logprobs"]
    all_logprobs = transformers_logits(REAL_MODEL, token_ids).log_softmax(1)
    expected = all_logprobs[range(len(token_ids) - 1), token_ids[1:]]
    assert logprobs["token_logprobs"] == pytest.approx([None, *expected.tolist()], abs=0.05)
    assert choice["text"] == "".join(logprobs["tokens"]) == sdk.detokenize(token_ids)
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)

    reply = sdk.generate(LONG_PROMPT, echo=True, logprobs=2, max_tokens=0)
    assert [token.logprob for token in reply.prompt_logprobs] == logprobs["token_logprobs"][:-3]
    assert reply.echo == LONG_PROMPT
    assert reply.token_ids == []
    assert reply.usage.completion_tokens == 0


def test_choices_of_several_prompts_come_in_order_streamed_or_not(real_server, sdk):
    prompts = ["One", "Two words"]
    fields = {"n": 2, "seed": 5, "max_tokens": 5, "ignore_eos": True}
    whole = real_server.post(prompts, **fields).json()
    streamed_texts = [""] * 4
    for event in real_server.events(prompts, **fields):
        (choice,) = event["choices"]
        streamed_texts[choice["index"]] += choice["text"]
    assert [choice["text"] for choice in whole["choices"]] == streamed_texts
    assert [reply.text for reply in sdk.batch(prompts, **fields)] == streamed_texts
    assert len(set(streamed_texts)) == 4
    assert whole["usage"]["prompt_tokens"] == 3
    assert whole["usage"]["completion_tokens"] == 20


def test_a_seed_gives_the_same_text_alone_and_in_a_batch(real_server):
    def generate(seed):
        return real_server.choice("Once upon a time" * (seed + 1), seed=seed, top_p=0.9, max_tokens=12)["text"]

    assert at_once(generate, range(8)) == [generate(seed) for seed in range(8)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_blocks(real_server, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection((real_server.http.base_url.host, real_server.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: real_server.status()["blocks"]["used"])
    until(lambda: real_server.status()["blocks"]["used"] == real_server.status()["running"] == 0)


def test_logs_are_json_and_name_the_request_but_not_its_prompt(real_server):
    request_id = real_server.post("a secret of mine", max_tokens=1).json()["id"].removeprefix("cmpl-")
    until(lambda: request_id in real_server.process.output())
    records = [json.loads(line) for line in real_server.process.output().splitlines() if line.startswith("{")]
    assert [record["role"] for record in records if record.get("request") == request_id] == ["gateway"]
    assert "secret" not in real_server.process.output()


def test_a_cache_salt_keeps_a_prompt_from_other_requests(real_server, sdk):
    def num_cached_tokens(cache_salt):
        usage = real_server.post(LONG_PROMPT[:200], max_tokens=1, cache_salt=cache_salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    sdk.generate(LONG_PROMPT[:200], max_tokens=1, cache_salt="first")
    assert num_cached_tokens("second") == 0
    assert num_cached_tokens("first") == 32


def test_bad_words_are_avoided_unless_a_grammar_allows_nothing_else(real_server, sdk):
    prompt = "The capital of France is"
    greedy = {"temperature": 0, "max_tokens": 6}
    assert " Paris" in real_server.choice(prompt, **greedy)["text"]
    text = real_server.choice(prompt, bad_words=["Paris"], **greedy)["text"]
    assert "Paris" not in text
    many_words = [f"word{number}" for number in range(100)]  # These are encoded in the sandbox.
    assert sdk.generate(prompt, bad_words=[*many_words, " Paris"], **greedy).text == text
    assert sdk.generate(prompt, bad_words=["Paris"], structured_outputs={"choice": [" Paris"]}).text == " Paris"


def test_a_reply_follows_a_grammar(real_server, sdk):
    grammar = 'root ::= " " city ("!" | "?")\ncity ::= "Oslo" | "Bergen"'
    reply = sdk.generate("The capital of France is", seed=0, structured_outputs={"grammar": grammar})
    assert reply.text in (" Oslo!", " Oslo?", " Bergen!", " Bergen?")
    assert real_server.choice("The capital of France is", seed=0, guided_grammar=grammar)["text"] == reply.text
    assert "unknown name" in real_server.post("Hello", structured_outputs={"grammar": "start: city"}).text
