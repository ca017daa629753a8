"""The HTTP face of the real processes with the real model."""

import json
import socket

import pytest
import torch
import transformers

from tests.servers import REAL_MODEL, at_once, until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_greedy_reply_is_that_of_transformers(openai_client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    reply = openai_client.chat.completions.create(
        model=REAL_MODEL, messages=QUESTION, temperature=0, max_completion_tokens=8
    )
    assert reply.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (inputs["input_ids"].shape[1], len(tokens))


def test_a_streamed_chat_is_the_whole_one(openai_client):
    fields = {"model": openai_client.models.list().data[0].id, "messages": QUESTION, "seed": 3, "max_tokens": 30}
    whole = openai_client.chat.completions.create(**fields)
    *chunks, last = openai_client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == (last.usage.prompt_tokens - 1) // 16 * 16


def test_a_seed_gives_one_text_in_any_company(real_server):
    def text(seed):
        return real_server.choice("Once upon a time" * (seed + 1), seed=seed, top_p=0.9, max_tokens=12)["text"]

    assert at_once(text, range(8)) == list(map(text, range(8)))


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ('{"prompt": "a", "top_p": 2, "stream": true}', 400, "top_p"),
        ('{"prompt": "a", "max_tokens": 9000, "stream": true}', 400, "8192"),
        ('{"prompt": "a", "suffix": "b"}', 400, "suffix: this field is not supported"),
        ('{"prompt": ["a", "b"], "n": 100}', 400, "128 choices"),
        ('{"prompt": ["a", ""], "stream": true}', 400, "empty"),
        pytest.param(
            json.dumps({"prompt": [1] * 4000, "n": 8, "echo": True, "logprobs": 20}), 400, "131072", id="scores"
        ),
        pytest.param(json.dumps({"prompt": "a" * 100_000, "n": 128}), 413, "limit", id="copies"),
        ('{"prompt": "a", "priority": -1}', 400, "--allow-priority"),
        ('{"prompt": "a", "deadline": 0.001, "max_tokens": 8000, "ignore_eos": true}', 408, "deadline"),
        ('{"prompt": "a", "structured_outputs": {"json": {"const": 99999999999999999999}}}', 400, "64 bits"),
        pytest.param(
            '{"prompt": "a", "structured_outputs": {"json": ' + '{"not": ' * 70 + "1" + "}" * 72,
            400,
            "nested",
            id="schema",
        ),
        ('{"prompt": [1, 2.5]}', 400, "integer"),
        ('{"prompt": "\\ud800"}', 400, "nicode"),
        ('{"prompt": "a", "stop": ["\\ud800"]}', 400, "nicode"),
        ('{"prompt": "a", "\\ud800": 1}', 400, "nicode"),
        ('{"prompt": "a", "model": "other"}', 404, REAL_MODEL),
        ("{}", 400, "prompt"),
        ("[]", 400, "JSON object"),
        ('{"prompt": ', 400, "not valid JSON"),
        pytest.param(json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(5000))}), 400, "4096", id="biases"),
        pytest.param(json.dumps(dict.fromkeys(range(200), 1)), 400, "200 entries", id="fields"),
        pytest.param("[" * 100_000, 400, "pars", id="deep"),
        pytest.param('{"prompt": "' + "a" * (17 << 20) + '"}', 413, "limit", id="huge"),
    ],
)
def test_a_bad_request_gets_its_cause(real_server, body, status, cause):
    response = real_server.http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(real_server, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection((real_server.http.base_url.host, real_server.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: real_server.status()["blocks"]["used"])
    until(lambda: real_server.status()["blocks"]["used"] == real_server.status()["running"] == 0)


def test_logs_are_json_and_name_the_request_but_not_its_prompt(real_server):
    request = real_server.post("a secret of mine", max_tokens=1).json()["id"].removeprefix("cmpl-")
    until(lambda: request in real_server.process.output())
    lines = [json.loads(line) for line in real_server.process.output().splitlines() if line.startswith("{")]
    assert [line["role"] for line in lines if line.get("request") == request] == ["gateway"]
    assert "secret" not in real_server.process.output()
