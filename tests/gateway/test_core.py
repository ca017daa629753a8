import random

import pytest

from tests.cards import WELCOME
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.control import ClusterStatus, MemberInfo
from tokenbus_common.protocol.output import Output
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import MAX_FAILED_ATTEMPTS, Caller, RequestTable

ASK = InferenceRequest(prompt="Hello")


def roster(*extra, without=None):
    names = ["scheduler", "tokenizer", "worker", "detokenizer", *extra]
    members = [MemberInfo(role=name.partition("-")[0], id=name, host="", pid=0) for name in names if name != without]
    return ClusterStatus(members=members)


@pytest.fixture
def table():
    table = RequestTable(GatewaySettings(max_concurrent_requests=4, recovery_timeout=60), random.Random(0), 0)
    table.receive("", WELCOME, 0)
    table.receive("", roster(), 0)
    return table


def sent(table, kind, now=0):
    return [message for _, message in table.tick(now) if isinstance(message, kind)]


def test_a_retry_has_the_same_seed_the_tokens_so_far_and_a_new_attempt(table):
    table.open(ASK, lambda event: None, 0)
    (first,) = sent(table, Encode)
    table.receive("", Accepted(attempt=first.route.attempt, num_prompt_tokens=1), 0)
    table.receive("", Output(attempts=[first.route.attempt], token_ids=[7], texts=["x"], ends={}), 0)
    table.receive("", roster("detokenizer-2", without="detokenizer"), 0)
    (second,) = sent(table, Encode)
    assert first.request.sampling.seed is not None
    assert (second.request.sampling, second.request.output) == (first.request.sampling, [7])
    assert second.route.attempt != first.route.attempt


def test_requests_spread_over_the_replicas(table):
    table.receive("", roster("detokenizer-2"), 0)
    for _ in range(4):
        table.open(ASK, lambda event: None, 0)
    chosen = sorted(each.route.detokenizer for each in sent(table, Encode))
    assert chosen == ["detokenizer"] * 2 + ["detokenizer-2"] * 2


def test_a_cancel_that_overtook_its_request_is_sent_again(table):
    request = table.open(ASK, lambda event: None, 0)
    attempt = sent(table, Encode)[0].route.attempt
    table.cancel(request)
    assert sent(table, Cancel) == [Cancel(attempt=attempt)]
    table.receive("", Accepted(attempt=attempt, num_prompt_tokens=1), 0)
    assert sent(table, Cancel) == [Cancel(attempt=attempt)]


def test_each_request_waits_its_full_time_for_a_missing_role_and_then_names_it(table):
    old, new = [], []
    table.open(ASK, old.append, 0)
    table.tick(0)
    table.receive("", roster(without="worker"), 100)
    table.open(ASK, new.append, 130)
    table.tick(159)
    assert old == []
    table.tick(161)
    assert ([(error.code, "worker" in str(error)) for error in old], new) == ([("unavailable", True)], [])


def test_a_request_that_keeps_losing_its_tokenizer_is_ended(table):
    events = []
    table.open(ASK, events.append, 0)
    for number in range(MAX_FAILED_ATTEMPTS):
        assert events == []
        table.tick(0)
        table.receive("", roster(f"tokenizer-{number}", without="tokenizer"), 0)
    assert [error.code for error in events] == ["internal"]


def test_admission_stops_at_the_limit_and_in_a_drain(table):
    for _ in range(4):
        table.open(ASK, print, 0)
    for table.admission.draining, code in ((False, "overloaded"), (True, "draining")):
        with pytest.raises(RequestError) as refusal:
            table.open(ASK, print, 0)
        assert refusal.value.code == code


def test_one_key_cannot_take_all_the_room():
    table = RequestTable(GatewaySettings(api_key=("a", "b"), max_concurrent_requests_per_key=1), random.Random(0), 0)
    first, second = (Caller(table.admission.tenant(key)) for key in "ab")
    request = table.open(ASK, print, 0, first)
    with pytest.raises(RequestError, match="with this key"):
        table.open(ASK, print, 0, first)
    table.open(ASK, print, 0, second)
    table.cancel(request)
    table.open(ASK, print, 0, first)


def test_a_deadline_ends_a_request_and_cancels_its_attempt(table):
    events = []
    table.open(InferenceRequest(prompt="a", sampling={"deadline": 5}), events.append, 0)
    assert (sent(table, Cancel, 4), len(sent(table, Cancel, 5))) == ([], 1)
    assert [error.code for error in events] == ["deadline"]
