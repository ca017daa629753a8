import pytest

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
