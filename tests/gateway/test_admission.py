"""The limits on open requests."""

import random

import pytest

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.request import Caller

HELLO = InferenceRequest(prompt="Hello")


def new_table(**settings):
    return RequestTable(GatewaySettings(**settings), random.Random(0), 0)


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
