"""The waiting queue's limit in bytes, and cancels of sequences that have not started."""

import tracemalloc

import pytest

from tests.scheduler.driver import RECOVERY_TIMEOUT, Driver, new_sequences
from tokenbus_common.protocol.control import MemberLeft
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Failed
from tokenbus_common.protocol.steps import Step

MAX_BYTES = 1 << 20
LONG_PROMPT = [1] * 10_000  # Two of these fit in MAX_BYTES.
NUM_BLOCKS = 2000


def outcomes(driver):
    answers = driver.take(Accepted | Failed)
    return [answer.code if isinstance(answer, Failed) else "accepted" for answer in answers]


def busy_driver():
    """Attempt 0 holds the only slot."""
    driver = Driver(max_waiting_bytes=MAX_BYTES).add_worker(num_blocks=NUM_BLOCKS, max_batch_size=1)
    driver.submit(LONG_PROMPT)
    assert outcomes(driver) == ["accepted"]
    return driver


@pytest.mark.parametrize(
    "new_driver", [busy_driver, lambda: Driver(max_waiting_bytes=MAX_BYTES)], ids=["queued", "parked"]
)
def test_a_request_past_the_limit_is_refused_until_a_cancel_makes_room(new_driver):
    driver = new_driver()
    for _ in range(3):
        driver.submit(LONG_PROMPT)
        driver.tick()
    first, _, refused = driver.take(Accepted | Failed)
    assert refused.code == "overloaded"
    assert f"limit of {MAX_BYTES} bytes" in refused.message

    driver.submit([1])
    driver.send("gateway", Cancel(attempt=first.attempt))
    driver.submit(LONG_PROMPT)
    assert outcomes(driver) == ["accepted", "accepted"]


def test_a_tenant_leaves_room_in_the_queue_for_another():
    driver = busy_driver()
    driver.weights = {"a": 1, "b": 1}
    for tenant in "aab":
        driver.submit(LONG_PROMPT, tenant=tenant)
    assert outcomes(driver) == ["accepted", "overloaded", "accepted"]


def test_expiry_and_admission_make_room():
    driver = Driver(max_waiting_bytes=MAX_BYTES)
    driver.submit(LONG_PROMPT * 2)
    assert outcomes(driver) == ["accepted"]
    driver.now = RECOVERY_TIMEOUT + 1
    assert outcomes(driver) == ["unavailable"]
    driver.submit(LONG_PROMPT * 2)
    assert outcomes(driver) == ["accepted"]
    driver.add_worker(num_blocks=NUM_BLOCKS).tick()
    assert driver.scheduler.sequences.queue.num_bytes == 0


def test_a_full_queue_takes_back_the_sequences_of_a_lost_group():
    driver = busy_driver()
    driver.submit(LONG_PROMPT * 2)
    driver.send("worker", MemberLeft(reason=""))
    assert outcomes(driver) == ["accepted"]
    assert len(driver.scheduler.sequences) == 2
    assert driver.scheduler.sequences.queue.num_bytes > MAX_BYTES


def test_streams_under_way_may_fill_the_queue_to_twice_its_limit():
    driver = busy_driver()
    for _ in range(5):
        driver.submit(LONG_PROMPT, output=[2])
    assert outcomes(driver) == ["accepted"] * 4 + ["overloaded"]


HEAVY_FIELDS = {
    "nothing": dict,
    "output": lambda: {"output": list(range(1000, 3000)), "max_tokens": 3000},
    "grammar": lambda: {"grammar": "".join(["\N{GRINNING FACE}"] * 10_000)},
    "logit_bias": lambda: {"logit_bias": {token_id: token_id / 5000 for token_id in range(1000, 2000)}},
    "stop": lambda: {"stop": [f"{number:\N{GRINNING FACE}>1000}" for number in range(10)]},
    "stop_token_ids": lambda: {"stop_token_ids": list(range(1000, 2000))},
    "schema": lambda: {"structured_outputs": {"json": {"enum": [[] for _ in range(2000)]}}},
}


@pytest.mark.parametrize("heavy_fields", HEAVY_FIELDS.values(), ids=HEAVY_FIELDS)
def test_the_counted_bytes_cover_the_memory_and_a_cancel_frees_it(heavy_fields):
    driver = busy_driver()
    # These stay ahead in the queue, and outnumber the cancelled ones.
    for _ in range(20):
        driver.submit([1])
    outcomes(driver)
    queue = driver.scheduler.sequences.queue
    num_bytes_before = queue.num_bytes
    tracemalloc.start()
    try:
        for _ in range(5):
            driver.submit([1], **heavy_fields())
        attempts = [accepted.attempt for accepted in driver.take(Accepted)]
        held_bytes, _ = tracemalloc.get_traced_memory()
        counted_bytes = queue.num_bytes - num_bytes_before
        for attempt in attempts:
            driver.send("gateway", Cancel(attempt=attempt))
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(attempts) == 5
    assert held_bytes <= counted_bytes
    assert kept_bytes < 20_000
    assert queue.num_bytes == num_bytes_before


def test_a_cancel_reaches_a_sequence_wherever_it_waits():
    driver = Driver().add_worker("large").add_worker("small", num_blocks=4, max_batch_size=2, max_batch_tokens=4)
    driver.send("large", MemberLeft(reason=""))
    driver.submit([1] * 10, max_tokens=1)
    driver.submit([2] * 10)  # Assigned to the group, whose steps have no budget left.
    driver.submit([3] * 100)  # Parked until a large group joins.
    driver.submit([4] * 10)  # Queued for a slot.
    driver.tick()
    assert [sequence.attempt for sequence in driver.group("small").waiting] == [1]
    for attempt in (1, 2, 3):
        driver.send("gateway", Cancel(attempt=attempt))

    driver.add_worker("restarted")
    assert driver.take(Step, "restarted") == []
    assert [new.token_ids for new in new_sequences(driver.run_until_idle("small"))] == [[1] * 10]
    assert not driver.scheduler.sequences
    driver.now = RECOVERY_TIMEOUT + 1
    assert driver.take(Failed) == []
