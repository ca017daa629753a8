"""The simulation with slots for adapters finds nothing in the real code, and finds each planted bug."""

import pytest

from tests.simulation.adapter_world import AdapterWorld
from tests.simulation.violations import Fault, ViolationError
from tests.simulation.world import simulate
from tokenbus_gateway.request import Request
from tokenbus_scheduler.adapters.scheduler import AdapterScheduler
from tokenbus_scheduler.adapters.slots import AdapterSlot


def test_every_reply_comes_from_one_version_of_its_adapter():
    coverage = simulate(range(8), AdapterWorld)
    assert {"evicted an adapter", "killed a worker in a load", "lost a scheduler", "unknown_model"} <= set(coverage)


def take_the_current_adapter(self, model):
    return model.adapter_named(self.inputs.model)


def trust_the_first_rank(self, member_id, loaded, on_loaded=AdapterScheduler.on_loaded):
    slots = next(slots for slots in self.slots_by_group.values() if member_id in slots.group.member_ids)
    slot = next(slot for slot in slots.slots if slot.index == loaded.slot)
    if member_id not in slot.pending_ranks:
        return []
    slot.pending_ranks = {member_id}
    return on_loaded(self, member_id, loaded)


def is_evictable_while_in_use(slot):
    return not slot.pending_ranks and all(sequence in slot.group.running.values() for sequence in slot.users)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "fault", "detail"),
    [
        (AdapterScheduler, "on_loaded", trust_the_first_rank, Fault.WRONG_ADAPTER, "its slot"),
        (AdapterSlot, "is_evictable", property(is_evictable_while_in_use), Fault.WRONG_ADAPTER, "its slot"),
        (Request, "adapter_on", take_the_current_adapter, Fault.WRONG_END, "unknown_model in place of"),
    ],
)
def test_a_planted_bug_is_found_for_its_own_reason(monkeypatch, owner, name, bug, fault, detail):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(ViolationError) as found:
        simulate(range(300), AdapterWorld)
    assert found.value.fault is fault
    assert detail in str(found.value)
