"""The status and the message with which a real server refuses a bad request."""

import json

import pytest

from tests.servers import REAL_MODEL

DEEP_SCHEMA = '{"not": ' * 70 + "1" + "}" * 70


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ('{"prompt": "a", "top_p": 2, "stream": true}', 400, "top_p"),
        ('{"prompt": "a", "max_tokens": 9000, "min_tokens": 9000, "stream": true}', 400, "only 8191"),
        ('{"prompt": "a", "suffix": "b"}', 400, "suffix: this field is not supported"),
        ('{"prompt": ["a", "b"], "n": 100}', 400, "128 choices"),
        ('{"prompt": ["a", ""], "stream": true}', 400, "empty"),
        pytest.param(
            json.dumps({"prompt": [1] * 4000, "n": 8, "echo": True, "logprobs": 20}), 400, "131072", id="logprobs"
        ),
        pytest.param(json.dumps({"prompt": "a" * 100_000, "n": 128}), 413, "limit", id="copies"),
        ('{"prompt": "a", "priority": -1}', 400, "--allow-priority"),
        ('{"prompt": "a", "deadline": 0.001, "max_tokens": 8000, "ignore_eos": true}', 408, "deadline"),
        ('{"prompt": "a", "structured_outputs": {"json": {"const": 99999999999999999999}}}', 400, "64 bits"),
        pytest.param(
            '{"prompt": "a", "structured_outputs": {"json": ' + DEEP_SCHEMA + "}}", 400, "nested", id="schema"
        ),
        ('{"prompt": [1, 2.5]}', 400, "integer"),
        ('{"prompt": "\\ud800"}', 400, "nicode"),
        ('{"prompt": "a", "stop": ["\\ud800"]}', 400, "nicode"),
        ('{"prompt": "a", "guided_json": "\\ud800"}', 400, "guided_json"),
        ('{"prompt": "a", "model": "other"}', 404, REAL_MODEL),
        ("{}", 400, "prompt"),
        ("[]", 400, "JSON object"),
        ('{"prompt": ', 400, "not valid JSON"),
        pytest.param(json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(5000))}), 400, "4096", id="biases"),
        pytest.param(json.dumps(dict.fromkeys(range(200), 1)), 400, "200 entries", id="fields"),
        pytest.param("[" * 100_000, 400, "nested 100000 deep", id="deep"),
        pytest.param('{"prompt": "' + "a" * (17 << 20) + '"}', 413, "limit", id="huge"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(real_server, body, status, cause):
    response = real_server.http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert response.headers["x-should-retry"] == "false"
