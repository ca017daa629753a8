import tempfile

import pytest
import zmq

from tests.servers import free_ports, until
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection, ConnectionLostError
from tokenbus_common.bus.hub import Hub
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import decode
from tokenbus_common.protocol.control import HUB, PROTOCOL, ExtendTimeout, Hello, MemberLeft, Ready
from tokenbus_common.protocol.scheduling import Cancel
from tokenbus_common.settings import BusSettings


class Bus:
    """A hub whose clock the test moves."""

    def __init__(self, **settings):
        self.address = BusAddress.parse(BusSettings(**settings))
        self.hub, self.now, self.inbox, self.links = Hub(self.address, timeout=4), 100.0, [], []

    def turn(self):
        self.inbox += self.hub.receive(self.now, self.hub.wait(0.01, self.now))
        return self.inbox

    def heard(self):
        return until(self.turn).pop(0)

    def dial(self, protocol=PROTOCOL, address=None):
        self.links.append(link := BusConnection(address or self.address, "worker"))
        link.send(HUB, Hello(protocol=protocol, role="worker", host="", pid=0))
        return link

    def member(self):
        link = self.dial()
        assert self.heard()[0] == link.id
        link.send(HUB, Ready())
        assert self.heard() == (link.id, Ready())
        return link

    def next_for(self, link):
        while (received := until(lambda: (self.turn(), link.receive(0))[1]))[1].type == "heartbeat":
            pass
        return received


@pytest.fixture
def bus(tmp_path):
    generate_keys(tmp_path)
    bus = Bus(bus=f"tcp://127.0.0.1:{free_ports(2)[0]}", bus_key=tmp_path / "bus.key")
    yield bus
    for link in bus.links:
        link.close()
    bus.hub.close()


def test_a_message_for_a_member_is_passed_on_with_its_sender(bus):
    one, other = bus.member(), bus.member()
    one.send(other.id, Cancel(attempt=5))
    assert (bus.next_for(other), bus.inbox) == ((one.id, Cancel(attempt=5)), [])


def test_a_closed_link_is_noticed_with_no_time_passing(bus):
    link = bus.member()
    bus.links.pop().close()
    assert bus.heard() == (link.id, MemberLeft(reason="its connection closed"))


def test_a_silent_member_is_dismissed_and_then_ignored(bus):
    link = bus.member()
    for _ in range(5):
        assert bus.inbox == []
        bus.now += 1
        bus.turn()
    assert bus.heard()[1].type == "member_left"
    link.send(HUB, Cancel(attempt=5))
    assert bus.next_for(link)[1].type == "dismiss"
    assert bus.dial().id == bus.heard()[0]


def test_an_excused_member_may_be_silent_for_that_much_longer(bus):
    link = bus.member()
    for message in (ExtendTimeout(seconds=3), Cancel(attempt=5)):
        link.send(HUB, message)
    assert bus.heard()[1] == Cancel(attempt=5)
    for _ in range(8):
        assert bus.inbox == []
        bus.now += 1
        bus.turn()
    assert bus.heard()[1].type == "member_left"


def test_a_hub_that_stood_still_blames_nobody(bus):
    bus.member()
    bus.now += 1000
    assert bus.turn() == []


def test_another_protocol_is_refused_with_the_reason(bus):
    _, dismissal = bus.next_for(bus.dial(protocol=PROTOCOL + 1))
    assert (dismissal.final, f"protocol {PROTOCOL + 1}" in dismissal.reason, bus.inbox) == (True, True, [])


def test_knowing_the_public_key_is_not_enough(bus, tmp_path):
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey, stranger.linger = bus.address.key[0], 0
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            stranger.connect(bus.address.inbound)
            assert monitor.poll(60_000)


def test_a_member_with_another_key_learns_that_the_handshake_failed(bus, tmp_path):
    generate_keys(tmp_path / "other")
    link = bus.dial(address=BusAddress.parse(BusSettings(bus=bus.address.name, bus_key=tmp_path / "other/bus.key")))
    with pytest.raises(ConnectionLostError, match="--bus-key"):
        link.receive(60)


def test_a_second_hub_cannot_take_an_ipc_folder_over():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        first = Bus(bus=f"ipc://{folder}")
        with pytest.raises(FatalError, match="another scheduler"):
            Bus(bus=f"ipc://{folder}")
        first.hub.close()


@pytest.mark.parametrize("address", ["tcp://0.0.0.0:5600", "tcp://scheduler:5600", "tcp://[::]:5600"])
def test_a_bus_beyond_loopback_needs_a_key_or_a_plain_word(address):
    with pytest.raises(FatalError, match="--bus-key"):
        BusAddress.parse(BusSettings(bus=address))
    assert BusAddress.parse(BusSettings(bus=address, insecure_bus=True)).outbound.endswith(":5601")


@pytest.mark.parametrize(
    "address", ["5600", "tcp://*:5600", "tcp://127.0.0.1", "tcp://127.0.0.1:x", "http://127.0.0.1:1", "ipc://"]
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(FatalError, match="--bus must be"):
        BusAddress.parse(BusSettings(bus=address))


@pytest.mark.parametrize("packed", [b"", b"\xc1", b"\x91" * 5000, b"\x81\x80\x01", b"\x81\xa4type\xa6cancel"])
def test_what_is_no_message_raises_one_kind_of_error(packed):
    with pytest.raises(ValueError):  # noqa: PT011 (msgpack's have no text)
        decode(packed)
