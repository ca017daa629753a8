"""Edits of the config file lose no stream, and the simulation notices a rollout that would."""

import pytest

from tests.simulation.fleet_hosts import ABSENT, Host
from tests.simulation.fleet_world import EDITS, FleetWorld
from tests.simulation.violations import Fault, ViolationError
from tests.simulation.world import simulate
from tokenbus_cli.fleet.rollout import Rollout
from tokenbus_common.protocol.control import SERVICES
from tokenbus_gateway.request import Request


def test_no_edit_loses_a_stream_or_restarts_another_model():
    coverage = simulate(range(24), FleetWorld)
    for event in (*EDITS, "split", "one host", "gave way", "moved", "stayed", "answered"):
        assert coverage[event], event


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1612, id="a wrong edit comes just as the one before has served"),
        pytest.param(1478, id="an edit at a fixed address is taken back"),
        pytest.param(1583, id="an edit at a fixed address replaces one that was about to start"),
        pytest.param(748, id="an old worker joins the bus of weights that are too large"),
    ],
)
def test_edits_in_quick_succession_lose_no_stream(seed):
    assert simulate([seed], FleetWorld)["answered"]


def settled_world(names, room):
    world = FleetWorld(seed=0)
    world.room = room
    world.hosts = [Host(world, set(SERVICES))]
    world.write([world.model_config(name, "0") for name in names], max_lag=0)
    world.settle()
    return world


def run_with(world, models, num_rounds=100):
    world.write(models, max_lag=0)
    for _ in range(num_rounds):
        world.run_round(opens_requests=False)


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        (["chat", "small", "new"], ["chat", "small", "large", "new"]),
        (["chat", "new", "large"], ["chat", "small", "new", "large"]),
        (["new", "small", "large"], ["chat", "new", "small", "large"]),
    ],
)
def test_a_removed_model_keeps_its_place_until_the_added_one_serves(names, listed):
    world = settled_world(["chat", "small", "large"], room=100)
    models = {model.name: model for model in world.history[-1]} | {"new": world.model_config("new", "0")}
    run_with(world, [models[name] for name in names], num_rounds=1)
    assert [plan.name for plan in world.plan().models] == listed
    world.settle()
    assert [plan.name for plan in world.plan().models] == names


def test_a_model_that_lacks_room_leaves_alone_one_that_serves_on_after_a_wrong_edit():
    world = settled_world(["a", "b"], room=2)
    workers = [member for member in world.members if member.role == "worker"]
    models = [world.history[-1][0], world.model_config("b", ABSENT)]
    run_with(world, models)
    run_with(world, [*models, world.model_config("c", "0")])
    assert [member for member in world.members if member.role == "worker"] == workers
    assert world.hosts[0].rollout.failures() == {"b": "no such model", "c": "no room"}


def test_an_edit_that_is_taken_back_after_the_old_workers_gave_way_makes_room_in_turn():
    world = settled_world(["a"], room=1)
    rollout = world.hosts[0].rollout
    original = world.history[-1]
    run_with(world, [world.model_config("a", "0")], num_rounds=1)
    while not rollout.wanted["a"].has_served:
        world.run_round(opens_requests=False)
    successor = rollout.wanted["a"]
    run_with(world, original, num_rounds=1)
    assert not successor.is_retired, "it has the only workers"
    world.settle()
    assert successor.gives_way_to is rollout.wanted["a"]


def test_a_gateway_that_hears_of_a_wrong_edit_first_uses_the_generation_that_the_other_hosts_bring_up():
    world = FleetWorld(seed=0)
    world.room = 1
    world.keeps_addresses = False
    world.hosts = [Host(world, {role}) for role in SERVICES]
    world.write([world.model_config("a", "0")], max_lag=0)
    world.settle()
    gateway_host, *other_hosts = world.hosts
    run_with(world, [world.model_config("a", "0")], num_rounds=1)
    world.write([world.model_config("a", ABSENT)], max_lag=0)
    for host in other_hosts:
        host.edits[0] = (world.now + 10, host.edits[0][1])
    for _ in range(200):
        world.run_round(opens_requests=False)
    assert gateway_host.rollout.failures() == {"a": "no such model"}

    world.open_request()
    for _ in range(200):
        world.run_round(opens_requests=False)
    assert world.clients[0].outcome in ("stop", "length")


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
