"""The request table, driven by messages and a clock."""

import random
from datetime import UTC, datetime

import pytest

from tests.gateway.fakes import OneBusTable, cluster_status
from tests.model_info import WELCOME
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.output import DirectResult, Output
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import MAX_FAILED_ATTEMPTS
from tokenbus_gateway.status import render_metrics

HELLO = InferenceRequest(prompt="Hello")


@pytest.fixture
def table():
    table = OneBusTable(GatewaySettings(recovery_timeout=60), random.Random(0), 0)
    table.receive("", WELCOME, 0)
    table.receive("", cluster_status(), 0)
    return table


def ignore(event):
    pass


def sent(table, message_type, now=0):
    return [message for _, message in table.tick(now) if isinstance(message, message_type)]


def start_reply(table):
    """Take the one unsent request as far as its first token, and return the message that its tokenizer got."""
    (encode,) = sent(table, Encode)
    table.receive("", Accepted(attempt=encode.route.attempt, num_prompt_tokens=1), 0)
    table.receive("", Output(attempts=[encode.route.attempt], token_ids=[7], texts=["x"], ends={}), 0)
    return encode


def test_a_retry_has_the_same_seed_the_tokens_so_far_and_a_new_attempt(table):
    table.open(HELLO, ignore, 0)
    first = start_reply(table)
    table.receive("", cluster_status("detokenizer-2", without=["detokenizer"]), 0)
    (second,) = sent(table, Encode)
    assert first.request.sampling.seed is not None
    assert second.request.sampling == first.request.sampling
    assert second.request.output == [7]
    assert second.route.attempt != first.route.attempt
    assert b"tokenbus_recoveries_total 1.0\n" in render_metrics(table)


def test_tokens_that_arrive_together_share_their_latency(table):
    table.open(HELLO, ignore, 0)
    attempt = start_reply(table).route.attempt
    table.receive("", Output(attempts=[attempt] * 4, token_ids=[7] * 4, texts=["x"] * 4, ends={}), 0.3)
    metrics = render_metrics(table)
    assert b'tokenbus_inter_token_latency_seconds_bucket{le="0.05"} 0.0\n' in metrics
    assert b'tokenbus_inter_token_latency_seconds_bucket{le="0.1"} 4.0\n' in metrics


def test_requests_spread_over_the_replicas(table):
    table.receive("", cluster_status("detokenizer-2"), 0)
    for _ in range(4):
        table.open(HELLO, ignore, 0)
    detokenizers = sorted(encode.route.detokenizer for encode in sent(table, Encode))
    assert detokenizers == ["detokenizer"] * 2 + ["detokenizer-2"] * 2


def test_a_cancel_that_overtook_its_request_is_sent_again(table):
    request = table.open(HELLO, ignore, 0)
    attempt = sent(table, Encode)[0].route.attempt
    table.cancel(request)
    assert (HUB, Cancel(attempt=attempt)) in table.tick(0)
    table.receive("", Accepted(attempt=attempt, num_prompt_tokens=1), 0)
    assert sent(table, Cancel) == [Cancel(attempt=attempt)]


def test_each_request_waits_its_full_time_for_a_missing_role_and_then_names_it(table):
    older_events = []
    newer_events = []
    table.open(HELLO, older_events.append, 0)
    table.tick(0)
    table.receive("", cluster_status(without=["worker"]), 100)
    table.open(HELLO, newer_events.append, 130)
    table.tick(159)
    assert older_events == []
    table.tick(161)
    (error,) = older_events
    assert error.code == "unavailable"
    assert "worker" in str(error)
    assert newer_events == []


def test_a_request_that_keeps_losing_its_tokenizer_is_ended(table):
    events = []
    table.open(HELLO, events.append, 0)
    for number in range(MAX_FAILED_ATTEMPTS):
        assert events == []
        table.tick(0)
        table.receive("", cluster_status(f"tokenizer-{number}", without=["tokenizer"]), 0)
    assert [error.code for error in events] == ["internal"]


def test_a_deadline_ends_a_request_and_cancels_its_attempt(table):
    events = []
    table.open(InferenceRequest(prompt="a", sampling={"deadline": 5}), events.append, 0)
    assert sent(table, Cancel, now=4) == []
    assert sent(table, Cancel, now=5)
    assert [error.code for error in events] == ["deadline"]


def cancel_receivers(table):
    return {receiver for receiver, message in table.tick(0) if isinstance(message, Cancel)}


def test_a_cancel_reaches_the_tokenizer_until_the_scheduler_has_the_attempt(table):
    at_tokenizer = table.open(HELLO, ignore, 0)
    table.tick(0)
    table.cancel(at_tokenizer)
    assert cancel_receivers(table) == {"tokenizer", HUB}

    at_scheduler = table.open(HELLO, ignore, 0)
    start_reply(table)
    table.cancel(at_scheduler)
    assert cancel_receivers(table) == {HUB}


def test_a_retry_cancels_the_earlier_attempt_at_its_tokenizer(table):
    table.open(HELLO, ignore, 0)
    table.tick(0)
    table.receive("", cluster_status("detokenizer-2", without=["detokenizer"]), 0)
    assert cancel_receivers(table) == {"tokenizer", HUB}


@pytest.mark.parametrize(("task", "prompt"), [("tokenize", "a"), ("detokenize", [7])])
def test_tokenizing_needs_no_worker_and_no_detokenizer(table, task, prompt):
    events = []
    table.receive("", cluster_status(without=["worker", "detokenizer"]), 0)
    table.open(HELLO, ignore, 0)
    table.open(InferenceRequest(task=task, prompt=prompt), events.append, 0)
    (encode,) = sent(table, Encode)
    table.tick(100)  # The recovery timeout has passed, and ends only the other request.
    table.receive("", DirectResult(attempt=encode.route.attempt, token_ids=[7]), 100)
    assert [event.token_ids for event in events] == [[7]]
    assert not table.requests


def test_tokenizing_names_the_service_that_it_lacks(table):
    events = []
    table.receive("", cluster_status(without=["worker", "tokenizer"]), 0)
    table.open(InferenceRequest(task="tokenize", prompt="a"), events.append, 0)
    assert sent(table, Encode, now=100) == []
    assert "for a tokenizer" in str(events[0])


def test_every_attempt_at_a_chat_is_rendered_at_the_time_of_its_opening():
    times = iter([datetime(2030, 12, 31, 23, 59, 59, tzinfo=UTC), datetime(2031, 1, 1, tzinfo=UTC)])
    table = OneBusTable(GatewaySettings(), random.Random(0), 0, wall_clock=times.__next__)
    table.receive("", cluster_status(), 0)
    table.open(InferenceRequest(chat={"messages": [{"role": "user", "content": "Hello"}]}), ignore, 0)
    first = start_reply(table)
    table.receive("", cluster_status("detokenizer-2", without=["detokenizer"]), 0)
    (second,) = sent(table, Encode)
    assert first.request.prompt_time == "2030-12-31T23:59:59+00:00"
    assert second.request.prompt_time == first.request.prompt_time


@pytest.mark.parametrize(
    ("change", "error_codes"),
    [
        ({"chat_template": "another"}, ["unavailable"]),
        ({"weights_digest": "another"}, ["unavailable"]),
        ({"commit": "only the README differs"}, []),
        ({"name": "renamed"}, []),
    ],
)
def test_a_reply_outlives_a_restart_only_if_the_model_has_the_same_content(table, change, error_codes):
    events = []
    table.open(HELLO, events.append, 0)
    start_reply(table)
    events.clear()
    table.reset(0)
    table.receive("", WELCOME.model_copy(update={"model": WELCOME.model.model_copy(update=change)}), 0)
    table.tick(0)
    assert [error.code for error in events] == error_codes


@pytest.mark.parametrize(("truncation", "error_codes"), [(-1, ["unavailable"]), (50, []), (None, [])])
def test_a_reply_ends_if_another_context_length_would_cut_its_prompt_elsewhere(table, truncation, error_codes):
    events = []
    table.open(InferenceRequest(prompt="Hello", sampling={"truncate_prompt_tokens": truncation}), events.append, 0)
    start_reply(table)
    events.clear()
    shorter = WELCOME.model.model_copy(update={"max_input_tokens": 99, "max_total_tokens": 100})
    for model, expected in ((WELCOME.model, []), (shorter, error_codes)):
        table.reset(0)
        table.receive("", WELCOME.model_copy(update={"model": model}), 0)
        table.tick(0)
        assert [error.code for error in events] == expected
