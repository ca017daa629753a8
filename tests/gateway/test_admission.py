"""The limits on open requests."""

import random
import weakref

import pytest

from tests.gateway.fakes import OneBusTable
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway import admission
from tokenbus_gateway.request import Caller
from tokenbus_gateway.size_limit import SizeLimit

HELLO = InferenceRequest(prompt="Hello")


def new_table(**settings):
    return OneBusTable(GatewaySettings(**settings), random.Random(0), 0)


def ignore(event):
    pass


def refusal(table, inputs):
    with pytest.raises(RequestError) as raised:
        table.open(inputs, ignore, 0)
    return raised.value


def test_admission_stops_at_the_limit_and_in_a_drain():
    table = new_table(max_concurrent_requests=4)
    for _ in range(4):
        table.open(HELLO, ignore, 0)
    assert refusal(table, HELLO).code == "overloaded"
    table.admission.draining = True
    assert refusal(table, HELLO).code == "draining"


def test_one_key_cannot_take_all_the_capacity():
    table = new_table(api_key=("a", "b"), max_concurrent_requests_per_key=1)
    first = Caller(table.admission.tenant("a"))
    second = Caller(table.admission.tenant("b"))
    request = table.open(HELLO, ignore, 0, first)
    with pytest.raises(RequestError, match="with this key"):
        table.open(HELLO, ignore, 0, first)
    table.open(HELLO, ignore, 0, second)
    table.cancel(request)
    table.open(HELLO, ignore, 0, first)


def tool_with_empty_objects(num_objects):
    return {"function": {"name": "f", "parameters": {"anyOf": [{}] * num_objects}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a" * 400_000},
        {"prompt": [1] * 12_000},
        {"chat": {"messages": [{"role": "user"}], "tools": [tool_with_empty_objects(12_000)]}},
    ],
    ids=["text", "token ids", "small objects"],
)
def test_the_memory_of_all_open_requests_is_bounded(monkeypatch, fields):
    monkeypatch.setattr(admission, "MAX_OPEN_REQUEST_BYTES", 1_000_000)
    table = new_table()
    large = InferenceRequest(**fields)
    first = table.open(large, ignore, 0)
    table.open(large, ignore, 0)
    error = refusal(table, large)
    assert error.code == "overloaded"
    assert "1000000 bytes" in str(error)
    table.open(HELLO, ignore, 0)
    table.cancel(first)
    table.open(large, ignore, 0)


def test_each_choice_is_packed_once(monkeypatch):
    packed = []
    encode = admission.encode

    def counting_encode(inputs):
        packed.append(inputs)
        return encode(inputs)

    monkeypatch.setattr(admission, "encode", counting_encode)
    table = new_table()
    choices = [InferenceRequest(prompt=prompt) for prompt in ("a", "b", "c")]
    measured_choices = table.admission.check_together(choices, SizeLimit(1 << 20))
    for inputs, measured in zip(choices, measured_choices, strict=True):
        table.open(inputs, ignore, 0, choice=measured)
    assert packed == choices


def test_the_choices_of_a_request_are_not_kept_after_their_check():
    table = new_table()
    choices = [InferenceRequest(prompt=prompt) for prompt in ("a", "b")]
    table.admission.check_together(choices, SizeLimit(1 << 20))
    first = weakref.ref(choices[0])
    del choices
    assert first() is None
