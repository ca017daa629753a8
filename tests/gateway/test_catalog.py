"""Several models behind one gateway: which one a request gets, and what a model that is down costs the others."""

import random

import pytest

from tests.gateway.fakes import cluster_status
from tests.model_info import MODEL_INFO, WELCOME
from tokenbus_common.errors import RequestError
from tokenbus_common.plan import GatewayPlan, ModelPlan
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import BusSettings, GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.status import status_report


def new_table(failure=None):
    """The models "chat" and "embed" serve, and "down" has no scheduler."""
    models = [ModelPlan(name=name, buses=[BusSettings(bus=name)]) for name in ("chat", "embed")]
    models.append(ModelPlan(name="down", buses=[BusSettings(bus="down")], adapter_names=["poet"], failure=failure))
    settings = GatewaySettings(max_concurrent_requests=10, recovery_timeout=60)
    table = RequestTable(GatewayPlan(settings=settings, models=models), random.Random(0), 0)
    for model in table.catalog.models[:2]:
        info = MODEL_INFO.model_copy(update={"name": model.name, "is_embedding_model": model.name == "embed"})
        model.upstream.receive("", WELCOME.model_copy(update={"model": info}), 0)
        model.upstream.receive("", cluster_status("gateway"), 0)
    return table


def open_request(table, model, now=0, **fields):
    return table.open(InferenceRequest(model=model, prompt="a", **fields), lambda _: None, now)


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [(None, "generate", "chat"), ("tgi", "tokenize", "chat"), (None, "embed", "embed"), ("embed", "tokenize", "embed")],
)
def test_a_request_goes_to_the_bus_of_its_model(name, task, expected):
    table = new_table()
    open_request(table, name, task=task)
    table.tick(0)
    assert [upstream.bus.bus for upstream in table.catalog.upstreams if upstream.tick(0)] == [expected]


def test_an_unknown_name_is_told_the_served_ones():
    with pytest.raises(RequestError, match="this server has chat, embed, down, poet") as raised:
        open_request(new_table(), "other")
    assert raised.value.code == "unknown_model"


def test_requests_wait_for_a_model_that_is_down_only_in_half_of_the_room_and_for_a_while():
    table = new_table()
    for _ in range(5):
        open_request(table, "poet")
    with pytest.raises(RequestError, match="down is down") as raised:
        open_request(table, "down")
    assert raised.value.code == "unavailable"
    table.tick(61)
    assert not table.requests
    with pytest.raises(RequestError, match="down is down"):
        open_request(table, "down", now=61)
    assert open_request(table, "chat", now=61)


def test_a_model_that_cannot_start_says_why_at_once():
    table = new_table(failure="no such folder")
    with pytest.raises(RequestError, match="cannot start: no such folder"):
        open_request(table, "down")
    report = status_report(table)
    assert [(model["serving"], model.get("cause")) for model in report["models"]][1:] == [
        (True, None),
        (False, "no such folder"),
    ]
    roles = [member["role"] for member in report["members"]]
    assert (roles.count("gateway"), roles.count("worker")) == (1, 2)
