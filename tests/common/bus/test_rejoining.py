"""How the hub sees a member that drops its connection in order to join again."""

import pytest


@pytest.mark.parametrize(
    ("error", "reason"), [("BlamelessRejoinError", "short of memory"), ("ConnectionLostError", "its connection closed")]
)
def test_only_a_blameless_rejoin_takes_its_leave(start_service, error, reason):
    hub = start_service("scheduler")
    member = start_service("worker")
    hub.wait_for("is ready")
    member.run(f"from tokenbus_common.bus import connection; raise connection.{error}('short of memory')")
    hub.wait_for(f"left: {reason}")
    member.wait_for("lost the hub")
