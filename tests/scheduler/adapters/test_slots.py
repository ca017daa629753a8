"""Which adapter a slot is filled with, and what waits for it."""

import pytest

from tests.model_info import with_adapters
from tests.scheduler.driver import Driver, hello, new_sequences
from tokenbus_common.protocol.control import HUB, AdaptersChanged, Capacity, Ready, Welcome
from tokenbus_common.protocol.scheduling import Cancel, Failed
from tokenbus_common.protocol.steps import AdapterLoaded, LoadAdapter, Step

WELCOME = with_adapters(a="1", b="2", c="3")
A, B, C = WELCOME.model.adapters


def driver_with_slots(max_loras):
    return Driver(WELCOME.model_copy(update={"model": WELCOME.model.model_copy(update={"max_loras": max_loras})}))


def submit_and_load(driver, adapter):
    """Returns the slots that were filled for the request."""
    driver.submit([1], adapter=adapter)
    slots = [load.slot for load in driver.take(LoadAdapter)]
    driver.send("worker", *(AdapterLoaded(slot=slot) for slot in slots))
    driver.tick()
    return slots


def test_the_least_recently_used_adapter_gives_way():
    driver = driver_with_slots(2).add_worker()
    filled = []
    for attempt, adapter in enumerate([A, B, A, C, A, B]):
        filled.append(submit_and_load(driver, adapter))
        driver.send("gateway", Cancel(attempt=attempt))
    assert filled == [[0], [1], [], [1], [], [1]]


def test_a_request_waits_for_every_rank_and_delays_no_other():
    driver = driver_with_slots(1)
    for rank, name in enumerate(["first", "second"]):
        driver.register_rank(name, group="pair", rank=rank, world_size=2)
    for name in ("first", "second"):
        driver.send(name, Ready(capacity=Capacity(num_blocks=50, max_batch_size=1, max_batch_tokens=64)))
    driver.submit([1], adapter=A)
    driver.tick()
    driver.send("first", AdapterLoaded(slot=0))
    driver.submit([2], max_tokens=1)
    assert {new.token_ids[0] for new in new_sequences(driver.take(Step))} == {2}
    driver.send("second", AdapterLoaded(slot=0, failure="it is broken"))
    assert [(failed.attempt, failed.message) for failed in driver.take(Failed)] == [(0, "it is broken")]


def test_a_busy_adapter_does_not_keep_its_slot_from_one_that_waits():
    driver = driver_with_slots(1).add_worker()
    assert submit_and_load(driver, A) == [0]
    assert submit_and_load(driver, B) == []
    assert submit_and_load(driver, A) == []
    driver.send("gateway", Cancel(attempt=0))
    assert [load.adapter for load in driver.take(LoadAdapter)] == [B]


def users_of_only_slot(driver):
    (slot,) = driver.scheduler.sequences.adapters.slots_by_group[driver.group()].slots
    return list(slot.users)


@pytest.mark.parametrize("waits_for_slot", [False, True])
def test_a_long_queue_on_a_cold_adapter_keeps_its_slot_for_one_batch(waits_for_slot):
    driver = driver_with_slots(1).add_worker(max_batch_size=4)
    driver.weights = {"x": 1, "y": 1, "z": 1}
    if waits_for_slot:
        driver.submit([1], max_tokens=1, tenant="x", adapter=C)
        driver.take(LoadAdapter)
    for tenant, adapter in [("x", A)] * 50 + [("z", A), ("y", B)]:
        driver.submit([1], max_tokens=1, tenant=tenant, adapter=adapter)
        driver.tick()

    batches = []
    if waits_for_slot:
        driver.send("worker", AdapterLoaded(slot=0))
        driver.run_until_idle()
    while loads := driver.take(LoadAdapter):
        driver.send("worker", AdapterLoaded(slot=0))
        tenants = "".join(sequence.tenant.name for sequence in users_of_only_slot(driver))
        batches.append((loads[0].adapter, tenants, len(new_sequences(driver.run_until_idle()))))
    assert batches == [(A, "xxxz", 4), (B, "y", 1), (A, "xxxx", 47)]


def test_a_member_that_joins_later_gets_the_current_list():
    driver = driver_with_slots(1)
    driver.take(Welcome)
    driver.send(HUB, AdaptersChanged(adapters=[C]))
    driver.send("later", hello("gateway"))
    assert [welcome.model.adapters for welcome in driver.take(Welcome)] == [[C]]
