"""Which versions a hub admits, and that a message of an unknown type costs no link."""

import pytest

from tests.common.bus.manual_hub import ManualHub
from tests.servers import free_ports
from tokenbus_common.bus.connection import BusConnection
from tokenbus_common.protocol.control import HUB, PROTOCOL, Hello
from tokenbus_common.protocol.records import Record
from tokenbus_common.protocol.scheduling import Cancel
from tokenbus_common.settings import BusSettings


class Novelty(Record):
    type: str = "novelty"


@pytest.fixture
def hub():
    with ManualHub(BusSettings(bus=f"tcp://127.0.0.1:{free_ports(2)[0]}")) as hub:
        yield hub


def say_hello(hub, role, protocol):
    connection = BusConnection(hub.address, role)
    hub.connections.append(connection)
    connection.send(HUB, Hello(protocol=protocol, role=role, host="", pid=0))
    return connection


def test_only_a_gateway_and_an_operator_may_be_one_version_ahead(hub):
    for role in ("gateway", "operator"):
        connection = say_hello(hub, role, PROTOCOL + 1)
        assert hub.next_for_scheduler()[0] == connection.id
    for role, ahead in [("gateway", 2), ("gateway", -1), ("tokenizer", 1), ("detokenizer", 1), ("worker", 1)]:
        _, eviction = hub.next_for_member(say_hello(hub, role, PROTOCOL + ahead))
        assert eviction.final
    assert hub.inbox == []


def test_the_hub_and_a_member_skip_a_message_of_an_unknown_type(hub):
    sender = hub.add_ready_member()
    receiver = hub.add_ready_member()
    for receiver_id in (HUB, receiver.id):
        sender.send(receiver_id, Novelty())
        sender.send(receiver_id, Cancel(attempt=1))
    assert hub.next_for_scheduler() == (sender.id, Cancel(attempt=1))
    assert hub.next_for_member(receiver) == (sender.id, Cancel(attempt=1))
