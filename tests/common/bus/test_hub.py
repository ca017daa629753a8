import tempfile

import pytest
import zmq

from tests.common.bus.manual_hub import MEMBER_TIMEOUT, ManualHub
from tests.servers import free_ports
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.bus.heartbeat import BUSY_GRACE_SECONDS
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import decode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Evict, ExtendTimeout, MemberLeft
from tokenbus_common.protocol.scheduling import Cancel
from tokenbus_common.settings import BusSettings

MESSAGE = Cancel(attempt=5)
MAX_SILENCE = MEMBER_TIMEOUT + int(BUSY_GRACE_SECONDS)  # these members answer pings


@pytest.fixture
def hub(tmp_path):
    generate_keys(tmp_path)
    port, _ = free_ports(2)
    with ManualHub(BusSettings(bus=f"tcp://127.0.0.1:{port}", bus_key=tmp_path / "bus.key")) as hub:
        yield hub


def test_a_message_for_a_member_is_forwarded_with_its_sender(hub):
    sender = hub.add_ready_member()
    receiver = hub.add_ready_member()
    sender.send(receiver.id, MESSAGE)
    assert hub.next_for_member(receiver) == (sender.id, MESSAGE)
    assert hub.inbox == []


def test_a_closed_connection_is_noticed_with_no_time_passing(hub):
    member = hub.add_ready_member()
    hub.connections.pop().close()
    assert hub.next_for_scheduler() == (member.id, MemberLeft(reason="its connection closed"))


def test_a_silent_member_is_evicted_and_then_ignored(hub):
    member = hub.add_ready_member()
    hub.advance(MAX_SILENCE)
    assert hub.inbox == []
    hub.advance(1)
    assert isinstance(hub.next_for_scheduler()[1], MemberLeft)

    member.send(HUB, MESSAGE)
    assert isinstance(hub.next_for_member(member)[1], Evict)
    newcomer = hub.connect()
    assert hub.next_for_scheduler()[0] == newcomer.id


def test_a_member_that_extends_its_timeout_may_be_silent_for_longer(hub):
    member = hub.add_ready_member()
    member.send(HUB, ExtendTimeout(seconds=3))
    member.send(HUB, MESSAGE)
    assert hub.next_for_scheduler() == (member.id, MESSAGE)
    hub.advance(MAX_SILENCE + 3)
    assert hub.inbox == []
    hub.advance(1)
    assert isinstance(hub.next_for_scheduler()[1], MemberLeft)


def test_a_hub_that_was_stalled_evicts_nobody(hub):
    hub.add_ready_member()
    hub.now += 1000
    assert hub.run_once() == []


def test_another_protocol_is_refused_with_the_reason(hub):
    member = hub.connect(protocol=PROTOCOL + 1)
    _, eviction = hub.next_for_member(member)
    assert eviction.final
    assert f"protocol {PROTOCOL + 1}" in eviction.reason
    assert hub.inbox == []


def test_knowing_the_public_key_is_not_enough(hub):
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey = hub.address.key.public
        stranger.linger = 0
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            stranger.connect(hub.address.inbound)
            assert monitor.poll(60_000)


def test_a_member_with_another_key_learns_that_the_handshake_failed(hub, tmp_path):
    generate_keys(tmp_path / "other")
    address = BusAddress.parse(BusSettings(bus=hub.address.name, bus_key=tmp_path / "other/bus.key"))
    member = hub.connect(address=address)
    with pytest.raises(ConnectionLostError, match="--bus-key"):
        member.receive(60)


def test_a_second_hub_cannot_take_over_an_ipc_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        settings = BusSettings(bus=f"ipc://{folder}")
        with ManualHub(settings), pytest.raises(FatalError, match="another scheduler"):
            ManualHub(settings)


@pytest.mark.parametrize("payload", [b"", b"\xc1", b"\x91" * 5000, b"\x81\x80\x01", b"\x81\xa4type\xa6cancel"])
def test_every_invalid_payload_raises_the_error_that_the_hub_catches(payload):
    with pytest.raises(ValueError):  # noqa: PT011 (msgpack's errors have no text)
        decode(payload)
