"""Real processes die, freeze and leave, and every stream ends with the text that it would have had."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from tests.models import save_tiny_model, transformers_logits
from tests.servers import Processes, until
from tests.system.streams import FIELDS, NUM_STREAMS, texts
from tokenbus import Client

each_fault = pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("logs")) as started:
        # Three streams do not fit in this cache, so they are preempted too.
        yield started.gateway("serve", tiny_model, "--device", "cpu", "--kv-cache-tokens", 2000, "--member-timeout", 2)


@pytest.fixture(scope="module")
def expected(server):
    return texts(server.ready())


@contextmanager
def recovering(server):
    """Fails unless a request recovers within the block: streams that end before a fault would prove nothing."""
    before = server.metric("tokenbus_recoveries_total")
    yield
    assert server.metric("tokenbus_recoveries_total") > before


def wait_until_replaced(server, role, victim):
    until(lambda: server.pids(role) not in ([], [victim]))
    until(lambda: server.status()["blocks"]["used"] == 0)


@each_fault
@pytest.mark.parametrize("role", ["scheduler", "worker", "detokenizer"])
def test_streams_outlive_a_service(server, expected, role, fault):
    (victim,) = server.ready().pids(role)
    with recovering(server):
        assert texts(server, lambda: os.kill(victim, fault)) == expected
    wait_until_replaced(server, role, victim)


@each_fault
def test_requests_outlive_the_tokenizer_that_holds_them(server, expected, fault):
    """A request leaves the tokenizer before its first token, so the tokenizer is frozen until all have reached it."""
    (victim,) = server.ready().pids("tokenizer")
    with recovering(server), ThreadPoolExecutor() as threads:
        os.kill(victim, signal.SIGSTOP)
        replies = threads.submit(texts, server)
        until(lambda: server.metric("tokenbus_open_requests") == NUM_STREAMS)
        os.kill(victim, fault)
        assert replies.result() == expected
    wait_until_replaced(server, "tokenizer", victim)


@each_fault
def test_an_sdk_stream_outlives_its_gateway(server, expected, fault):
    (victim,) = server.ready().pids("gateway")
    with Client(server.sdk) as client:
        stream = client.stream("Hello", seed=0, **FIELDS)
        first = next(stream).text
        os.kill(victim, fault)
        assert first + "".join(piece.text for piece in stream) == expected[0]
    num_tokens_of_new_gateway = server.metric("tokenbus_generation_tokens_total")
    assert 0 < num_tokens_of_new_gateway < FIELDS["max_tokens"]


@pytest.mark.slow
def test_a_forced_call_with_logprobs_outlives_each_service(server):
    long_word = {"type": "string", "pattern": "^[a-z]{600}$"}
    parameters = {"properties": {"a": long_word}, "required": ["a"], "additionalProperties": False}
    fields = {
        "tools": [{"function": {"name": "say", "parameters": parameters}}],
        "tool_choice": {"function": {"name": "say"}},
        "seed": 1,
        "logprobs": 1,
        "echo": True,
    }
    with Client(server.sdk) as client:

        def pieces(role_to_kill=None):
            victims = server.ready().pids(role_to_kill)
            stream = client.stream_chat([{"role": "user", "content": "Hi"}], **fields)
            early = [next(stream) for _ in range(60)]  # into the arguments
            for victim in victims:
                os.kill(victim, signal.SIGKILL)
            return [replace(piece, usage=None) for piece in (*early, *stream)]

        undisturbed = pieces()
        assert undisturbed[0].prompt_logprobs
        assert undisturbed[-1].finish_reason == "tool_calls"
        for role in ("detokenizer", "worker"):
            with recovering(server):
                assert pieces(role) == undisturbed, role
        assert pieces("gateway") == undisturbed
        assert 0 < server.metric("tokenbus_generation_tokens_total") < len(undisturbed)


def test_sigterm_lets_open_streams_finish_and_refuses_new_ones(server, expected):
    def drain():
        (worker,) = server.pids("worker")
        os.kill(worker, signal.SIGSTOP)  # so that the streams cannot end before the drain has begun
        server.process.terminate()
        until(lambda: not server.healthy())
        assert server.post("Hello").json()["error"]["code"] == "draining"
        with suppress(ProcessLookupError):  # On a slow machine, the supervisor has replaced it by now.
            os.kill(worker, signal.SIGCONT)

    assert texts(server.ready(), drain) == expected
    assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_drain_that_runs_out_of_time_ends_its_streams_with_an_error(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu", "--graceful-termination-timeout", 0).ready()
    events = server.events("Hello", max_tokens=4000, ignore_eos=True)
    next(events)
    os.kill(server.pids("worker")[0], signal.SIGSTOP)
    server.process.terminate()
    assert list(events)[-1]["error"]["code"] == "draining"
    assert server.process.wait(60) == 0


@pytest.mark.slow
def test_two_ranks_compute_the_model_and_form_a_new_group_when_one_is_killed(processes, tmp_path):
    folder = save_tiny_model(tmp_path / "model", attention_bias=True, mlp_bias=True)
    features = ["--speculate", 3, "--draft-model", folder, "--kv-cache-tokens", 128, "--swap-space", 0.01]
    server = processes.gateway("serve", folder, "--device", "cpu", "--tensor-parallel", 2, *features).ready()

    prompt = list(range(0, 333, 9))
    token_ids = server.choice(prompt, temperature=0, ignore_eos=True, return_token_ids=True)["token_ids"]
    logits = transformers_logits(folder, prompt + token_ids)[len(prompt) - 1 : -1]
    chosen_logits = logits[range(len(token_ids)), token_ids]
    assert (logits.max(1).values - chosen_logits).max() < 0.03

    expected = texts(server, max_tokens=60)
    survivor, victim = server.pids("worker")
    with recovering(server):
        assert texts(server, lambda: os.kill(victim, signal.SIGKILL), max_tokens=60) == expected
    until(lambda: victim not in server.pids("worker"))
    assert until(lambda: server.pids("worker"))[0] == survivor
    assert server.metric("tokenbus_accepted_draft_tokens_total") > 0
