"""Real processes die, freeze and leave, and every stream ends with the text that it would have had."""

import os
import signal
from dataclasses import replace

import pytest

from tests.models import save_tiny_model, transformers_logits
from tests.servers import Processes, until
from tests.system.streams import FIELDS, texts
from tokenbus import Client

ROLES = ["tokenizer", "scheduler", "worker", "detokenizer"]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("logs")) as started:
        # Three streams do not fit in this cache, so they are preempted too.
        yield started.gateway("serve", tiny_model, "--device", "cpu", "--kv-cache-tokens", 2000, "--member-timeout", 2)


@pytest.fixture(scope="module")
def expected(server):
    return texts(server.ready())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda each: each.name)
@pytest.mark.parametrize("role", ROLES)
def test_streams_outlive_a_service(server, expected, role, fault):
    (victim,) = server.ready().pids(role)
    assert texts(server, lambda: os.kill(victim, fault)) == expected
    until(lambda: server.pids(role) not in ([], [victim]) and server.status()["blocks"]["used"] == 0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda each: each.name)
def test_an_sdk_stream_outlives_its_gateway(server, expected, fault):
    (victim,) = server.ready().pids("gateway")
    with Client(server.sdk) as client:
        stream = client.stream("Hello", seed=0, **FIELDS)
        first = next(stream).text
        os.kill(victim, fault)
        assert first + "".join(piece.text for piece in stream) == expected[0]


def test_sigterm_lets_open_streams_finish_and_refuses_new_ones(server, expected):
    def drain():
        server.process.terminate()
        until(lambda: not server.healthy())

    assert texts(server.ready(), drain) == expected
    assert server.process.wait(60) == 0


def test_a_drain_that_runs_out_of_time_ends_its_streams_with_an_error(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu", "--graceful-termination-timeout", 0).ready()
    events = server.events("Hello", max_tokens=4000, ignore_eos=True)
    next(events)
    os.kill(server.pids("worker")[0], signal.SIGSTOP)
    server.process.terminate()
    assert list(events)[-1]["error"]["code"] == "draining"
    assert server.process.wait(60) == 0


def test_ranks_compute_the_model_and_meet_anew_when_one_is_killed(processes, tmp_path):
    folder = save_tiny_model(tmp_path / "model", attention_bias=True, mlp_bias=True)
    features = "--speculate", 3, "--draft-model", folder, "--kv-cache-tokens", 128, "--swap-space", 0.01
    server = processes.gateway("serve", folder, "--device", "cpu", "--tensor-parallel", 2, *features).ready()
    prompt = list(range(0, 333, 9))
    tokens = server.choice(prompt, temperature=0, ignore_eos=True, return_token_ids=True)["token_ids"]
    logits = transformers_logits(folder, prompt + tokens)[len(prompt) - 1 : -1]
    assert (logits.max(1).values - logits[range(16), tokens]).max() < 0.03
    expected, (survivor, *_, victim) = texts(server, max_tokens=60), server.pids("worker")
    assert texts(server, lambda: os.kill(victim, signal.SIGKILL), max_tokens=60) == expected
    assert until(lambda: victim not in server.pids("worker") and server.pids("worker"))[0] == survivor
    assert "tokenbus_accepted_draft_tokens_total 0.0" not in server.http.get("/metrics").text


def test_grammar_calls_and_scores_outlive_each_service(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu").ready()
    word = {"type": "string", "pattern": "^[a-z]{600}$"}
    tool = {
        "function": {
            "name": "say",
            "parameters": {"properties": {"a": word}, "required": ["a"], "additionalProperties": False},
        }
    }
    fields = {"tools": [tool], "tool_choice": {"function": {"name": "say"}}, "seed": 1, "logprobs": 1, "echo": True}
    with Client(server.sdk) as client:

        def pieces(role=None):
            victims = server.ready().pids(role)
            stream = client.stream_chat([{"role": "user", "content": "Hi"}], **fields)
            early = [next(stream) for _ in range(60)]  # into the arguments
            for victim in victims:
                os.kill(victim, signal.SIGKILL)
            return [replace(piece, usage=None) for piece in (*early, *stream)]

        expected = pieces()
        assert (expected[-1].finish_reason, bool(expected[0].prompt_logprobs)) == ("tool_calls", True)
        for role in ("detokenizer", "worker", "gateway"):
            assert pieces(role) == expected, role
