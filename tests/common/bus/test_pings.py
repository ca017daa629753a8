"""A busy process stays on the bus, and a frozen one does not."""

import tempfile

import pytest

from tests.servers import free_ports
from tokenbus_common.bus.keys import generate_keys


@pytest.fixture(params=["ipc", "encrypted tcp"])
def bus(request, tmp_path):
    if request.param == "ipc":
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            yield {"bus": f"ipc://{folder}"}
    else:
        generate_keys(tmp_path)
        port, _ = free_ports(2)
        yield {"bus": f"tcp://127.0.0.1:{port}", "bus_key": str(tmp_path / "bus.key")}


def test_a_busy_member_stays_and_a_frozen_one_is_evicted(start_service, bus):
    hub = start_service("scheduler", bus=bus)
    member = start_service("worker", bus=bus)
    hub.wait_for("is ready")
    member.run("hold_gil(2); say('woke')")
    member.wait_for("woke")
    assert "left" not in hub.output()

    member.suspend()
    hub.wait_for("left: it was silent to pings")


def test_a_member_stays_with_a_busy_hub_and_leaves_a_frozen_one(start_service, bus):
    hub = start_service("scheduler", bus=bus)
    member = start_service("worker", bus=bus)
    hub.wait_for("is ready")
    hub.run("hold_gil(2); say('woke')")
    hub.wait_for("woke")
    assert "lost the hub" not in member.output()

    hub.suspend()
    member.wait_for("lost the hub")
    assert "the scheduler is silent" not in member.output()  # the cause that is given once the grace has run out


def test_a_member_leaves_a_hub_that_stays_hung(start_service):
    hub = start_service("scheduler")
    shorten_grace = "sys.modules[ServiceLoop.__module__].BUSY_GRACE_SECONDS = 0.2"
    member = start_service("worker", loading=shorten_grace)
    hub.wait_for("is ready")
    hub.run("hang()")
    member.wait_for("the scheduler is silent")
