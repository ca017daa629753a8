"""Several models behind one gateway: which one a request gets, and what a model that is down costs the others."""

import random

import pytest

from tests.gateway.fakes import cluster_status
from tests.model_info import MODEL_INFO, WELCOME
from tokenbus_common.errors import RequestError
from tokenbus_common.plan import GatewayPlan, ModelPlan
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import BusSettings, GatewaySettings, TenantSettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.request import Caller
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


def undescribed_table(*names, failed=(), tenants=None):
    models = [
        ModelPlan(name=name, buses=[BusSettings(bus=name)], failure="no such folder" if name in failed else None)
        for name in names
    ]
    settings = GatewaySettings(max_concurrent_requests=10, recovery_timeout=60)
    return RequestTable(GatewayPlan(settings=settings, models=models, tenants=tenants or {}), random.Random(0), 0)


def start(table, name, without=()):
    upstream = table.catalog.find(name).upstream
    info = MODEL_INFO.model_copy(update={"name": name, "is_embedding_model": name == "embed"})
    upstream.receive("", WELCOME.model_copy(update={"model": info}), 0)
    upstream.receive("", cluster_status("gateway", without=without), 0)


def buses_with_attempts(table, now=0):
    table.tick(now)
    return [upstream.bus.bus for upstream in table.catalog.upstreams if upstream.tick(now)]


def test_a_failed_first_model_stops_only_the_unnamed_requests_that_generate():
    table = undescribed_table("chat", "embed", "other", failed=["chat"])
    start(table, "embed")
    start(table, "other")
    open_request(table, None, task="embed")
    assert buses_with_attempts(table) == ["embed"]
    with pytest.raises(RequestError, match="chat cannot start"):
        open_request(table, None)


@pytest.mark.parametrize("num_started_before", [0, 1])
def test_an_unnamed_embedding_waits_for_the_embedder(num_started_before):
    table = undescribed_table("chat", "embed")
    if num_started_before:
        start(table, "chat")
    request = open_request(table, None, task="embed")
    start(table, "chat")
    assert buses_with_attempts(table) == []
    start(table, "embed")
    assert buses_with_attempts(table) == ["embed"]
    table.cancel(request)
    assert [table.metrics.series(model, "").num_open_requests for model in table.catalog.models] == [0, 0]


def test_a_waiting_request_is_counted_once_and_for_the_model_that_it_now_has():
    def num_waiting():
        return [model["waiting"] for model in status_report(table)["models"]]

    table = undescribed_table("chat", "embed")
    open_request(table, None, task="embed")
    cancelled = open_request(table, None, task="embed")
    assert num_waiting() == [2, 0]
    start(table, "chat")
    table.tick(0)
    assert num_waiting() == [0, 2]
    table.cancel(cancelled)
    assert num_waiting() == [0, 1]
    start(table, "embed")
    table.tick(0)
    assert num_waiting() == [0, 0]


@pytest.mark.parametrize("task", ["generate", "tokenize", "detokenize"])
def test_tokenizing_goes_to_the_model_that_would_generate(task):
    table = undescribed_table("embed", "zchat")
    start(table, "embed")
    start(table, "zchat")
    open_request(table, None, task=task)
    assert buses_with_attempts(table) == ["zchat"]
    assert table.catalog.info(None).name == "zchat"


def test_a_dead_model_leaves_room_to_wait_for_a_restarting_worker():
    table = undescribed_table("chat", "down")
    start(table, "chat", without=["worker"])
    for _ in range(5):
        open_request(table, "down")
    for _ in range(3):
        open_request(table, "chat")
    with pytest.raises(RequestError, match="chat is down"):
        open_request(table, "chat")


def test_a_dead_model_takes_only_half_of_a_tenants_limit():
    table = undescribed_table("chat", "down", tenants={"mail": TenantSettings(keys=("k",), max_concurrent_requests=4)})
    start(table, "chat")

    def open_for(model):
        return table.open(InferenceRequest(model=model, prompt="a"), lambda _: None, 0, Caller("mail"))

    for _ in range(2):
        open_for("down")
    with pytest.raises(RequestError, match="down is down"):
        open_for("down")
    assert open_for("chat")


def test_tokenizing_needs_no_worker_however_long_it_has_been_missing():
    table = undescribed_table("chat", "embed")
    start(table, "chat", without=["worker"])
    open_request(table, "chat", now=61, task="tokenize")
    assert buses_with_attempts(table, now=61) == ["chat"]
