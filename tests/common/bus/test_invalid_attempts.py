"""A request that is invalid on the bus fails alone, and the member that carried it stays."""

from types import SimpleNamespace

import pytest

from tests.common.bus.manual_hub import ManualHub
from tests.model_info import MODEL_INFO
from tests.servers import free_ports, until
from tokenbus_common.bus.heartbeat import BusState
from tokenbus_common.bus.service_loop import Core, ServiceLoop
from tokenbus_common.protocol.control import HUB, MemberLeft, Welcome
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_common.protocol.scheduling import Cancel, Encode, Submit
from tokenbus_common.settings import BusSettings, SharedSettings

INVALID_SAMPLING = SamplingParams.model_construct(top_p=2)
NEXT_MESSAGE = Cancel(attempt=6)


class RecordingCore(Core):
    def __init__(self):
        self.messages = []

    def receive(self, sender, message, now):
        self.messages.append(message)
        return []


@pytest.fixture
def hub():
    port, _ = free_ports(2)
    with ManualHub(BusSettings(bus=f"tcp://127.0.0.1:{port}")) as hub:
        yield hub


def route_of(gateway):
    return Route(request_id="", attempt=5, gateway=gateway.id, detokenizer="")


def test_an_invalid_encode_fails_its_request_and_the_tokenizer_stays(hub):
    gateway = hub.add_ready_member()
    core = RecordingCore()
    heartbeater = SimpleNamespace(add_bus=BusState, progress=lambda: None)
    loop = ServiceLoop("tokenizer", core, hub.address, heartbeater)
    loop.on_connection = hub.connections.append
    loop.run_once(0)
    tokenizer_id, _ = hub.next_for_scheduler()
    hub.hub.send(tokenizer_id, Welcome(model=MODEL_INFO, settings=SharedSettings()))

    request = InferenceRequest(prompt="a", sampling=INVALID_SAMPLING)
    gateway.send(tokenizer_id, Encode(route=route_of(gateway), request=request, recovery_timeout=1))
    gateway.send(tokenizer_id, NEXT_MESSAGE)

    def has_next_message():
        assert hub.run_once() == []
        loop.run_once(0)
        return NEXT_MESSAGE in core.messages

    until(has_next_message)
    assert [message.type for message in core.messages] == ["welcome", "cancel"]
    _, failed = hub.next_for_member(gateway)
    assert (failed.attempt, failed.code) == (5, "invalid_request")
    assert failed.message.startswith("sampling.top_p: ")


def invalid_submit(route):
    fields = {"prompt_token_ids": [1], "output_token_ids": [], "stop_token_ids": [], "recovery_timeout": 1}
    return Submit.model_construct(route=route, sampling=INVALID_SAMPLING, **fields)


def test_an_invalid_submit_fails_its_request_and_the_tokenizer_stays(hub):
    gateway = hub.add_ready_member()
    tokenizer = hub.add_ready_member()
    tokenizer.send(HUB, invalid_submit(route_of(gateway)))
    tokenizer.send(HUB, NEXT_MESSAGE)
    assert hub.next_for_scheduler() == (tokenizer.id, NEXT_MESSAGE)
    _, failed = hub.next_for_member(gateway)
    assert failed.attempt == 5
    assert failed.message.startswith("sampling.top_p: ")


def test_a_message_that_names_no_attempt_still_evicts_its_sender(hub):
    tokenizer = hub.add_ready_member()
    tokenizer.send(HUB, invalid_submit(route=None))
    assert hub.next_for_scheduler() == (tokenizer.id, MemberLeft(reason="it sent an invalid message"))
