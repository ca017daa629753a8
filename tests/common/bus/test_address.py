import socket

import pytest
import zmq

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import BusSettings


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

    monkeypatch.setattr("tokenbus_common.bus.address.getaddrinfo", getaddrinfo)
    address = BusAddress.parse(BusSettings(bus="tcp://scheduler:5600", insecure_bus=True))
    with zmq.Context() as context:
        address.new_socket(context, zmq.PUSH).close()  # the scheduler's host has no record yet
        records += [(family, socket.SOCK_STREAM, 0, "", ("", 0)) for family in families]
        with address.new_socket(context, zmq.PUSH) as push:
            assert bool(push.ipv6) == uses_ipv6
