import select
import socket
import threading
import time

import pytest
import zmq

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection, ConnectionLostError
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import decode
from tokenbus_common.settings import BusSettings

RECORDS = {
    socket.AF_INET: (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0)),
    socket.AF_INET6: (socket.AF_INET6, socket.SOCK_STREAM, 0, "", ("::1", 0, 0, 0)),
}


@pytest.mark.parametrize("name", ["tcp://0.0.0.0:5600", "tcp://scheduler:5600", "tcp://[::]:5600"])
def test_a_bus_beyond_loopback_needs_a_key_or_the_insecure_flag(name):
    with pytest.raises(FatalError, match="--bus-key"):
        BusAddress.parse(BusSettings(bus=name))
    address = BusAddress.parse(BusSettings(bus=name, insecure_bus=True))
    assert address.outbound.endswith(":5601")


@pytest.mark.parametrize(
    "name", ["5600", "tcp://*:5600", "tcp://127.0.0.1", "tcp://127.0.0.1:x", "http://127.0.0.1:1", "ipc://"]
)
def test_a_malformed_address_is_refused(name):
    with pytest.raises(FatalError, match="--bus must be"):
        BusAddress.parse(BusSettings(bus=name))


@pytest.mark.parametrize(
    ("families", "uses_ipv6"),
    [([socket.AF_INET6], True), ([socket.AF_INET], False), ([socket.AF_INET6, socket.AF_INET], False)],
)
def test_a_name_is_reached_over_ipv6_if_it_has_no_other_address(monkeypatch, families, uses_ipv6):
    records = []

    def getaddrinfo(*_, **__):
        if not records:
            raise socket.gaierror
        return records

    monkeypatch.setattr("tokenbus_common.bus.host_lookup.getaddrinfo", getaddrinfo)
    address = BusAddress.parse(BusSettings(bus="tcp://scheduler:5600", insecure_bus=True))
    with zmq.Context() as context:
        address.new_socket(context, zmq.PUSH).close()  # the scheduler's host has no record yet
        records += [RECORDS[family] for family in families]
        with address.new_socket(context, zmq.PUSH) as push:
            assert bool(push.ipv6) == uses_ipv6


def test_a_slow_lookup_blocks_no_member_and_loses_no_hello(monkeypatch):
    may_answer = threading.Event()

    def getaddrinfo(*_, **__):
        assert threading.current_thread() is not threading.main_thread()
        may_answer.wait(10)
        return [RECORDS[socket.AF_INET]]

    monkeypatch.setattr("tokenbus_common.bus.host_lookup.getaddrinfo", getaddrinfo)
    with zmq.Context() as context, context.socket(zmq.PULL) as hub, context.socket(zmq.XPUB) as publisher:
        inbound = f"tcp://scheduler.invalid:{hub.bind_to_random_port('tcp://127.0.0.1')}"
        outbound = f"tcp://scheduler.invalid:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
        connection = BusConnection(BusAddress(inbound, inbound, outbound, ipc_folder=None, key=None), "gateway")
        try:
            connection.send_hello()
            assert connection.receive(0) is None
            may_answer.set()
            readable, _, _ = select.select([each.FD for each in connection.sockets], [], [], 10)
            assert readable, "an event loop would not wake"
            connection.receive(10)
            assert hub.poll(10_000)
            assert decode(hub.recv_multipart()[1]).role == "gateway"
        finally:
            connection.close()


def test_a_name_that_is_not_found_is_looked_up_at_growing_pauses(monkeypatch):
    lookup_times = []
    now = time.monotonic()

    def getaddrinfo(*_, **__):
        lookup_times.append(now)
        raise socket.gaierror

    monkeypatch.setattr("tokenbus_common.bus.host_lookup.getaddrinfo", getaddrinfo)
    monkeypatch.setattr("tokenbus_common.bus.host_lookup.monotonic", lambda: now)
    address = BusAddress.parse(BusSettings(bus="tcp://scheduler.invalid:5600", insecure_bus=True))
    for _ in range(40):
        connection = BusConnection(address, "gateway")
        with pytest.raises(ConnectionLostError, match=r"scheduler\.invalid is not found"):
            connection.receive(10)
        connection.close()
        now += 0.25
    assert [round(each - lookup_times[0], 2) for each in lookup_times] == [0, 0.25, 0.75, 1.75, 3.5, 5.5, 7.5, 9.5]
