"""Edits of the config file lose no stream, and the simulation notices a rollout that would."""

import pytest

from tests.simulation.fleet_world import EDITS, FleetWorld
from tests.simulation.violations import Fault, ViolationError
from tests.simulation.world import simulate
from tokenbus_cli.fleet.rollout import Rollout
from tokenbus_gateway.request import Request


def test_no_edit_loses_a_stream_or_restarts_another_model():
    coverage = simulate(range(24), FleetWorld)
    for event in (*EDITS, "split", "one host", "gave way", "moved", "stayed", "answered"):
        assert coverage[event], event


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "planted", "faults"),
    [
        (Rollout, "_is_drained", lambda *_: True, {Fault.WRONG_END}),
        (Rollout, "_resume", lambda *_: None, {Fault.WRONG_END, Fault.NEVER_ENDS}),
        (Rollout, "_make_room", lambda *_: None, {Fault.NEVER_ENDS}),
        (Request, "can_continue", lambda *_: True, {Fault.WRONG_TOKENS}),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, owner, name, planted, faults):
    if name == "can_continue":
        monkeypatch.setattr("tokenbus_gateway.core.can_move", lambda request, old, new: new.is_serving)
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(ViolationError) as found:
        simulate(range(300), FleetWorld)
    assert found.value.fault in faults
