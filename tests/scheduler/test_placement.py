"""Which group a sequence is assigned to."""

from tests.scheduler.driver import SAMPLED_TOKEN_ID, Driver, new_sequences
from tokenbus_common.protocol.control import MemberLeft
from tokenbus_common.protocol.steps import Step


def admitted_lengths(driver, worker):
    return [len(new.token_ids) for new in new_sequences(driver.take(Step, worker))]


def test_a_request_goes_to_the_idle_group_unless_its_prefix_is_cached_on_the_busy_one():
    driver = Driver().add_worker("busy", max_batch_tokens=200).add_worker("idle")
    driver.submit([1] * 100)
    driver.take(Step)
    driver.complete_step([0], "busy")
    driver.complete_step([0], "busy")
    driver.submit([1] * 100 + [5])
    driver.submit([2] * 20)
    assert admitted_lengths(driver, "busy") == [101]
    assert admitted_lengths(driver, "idle") == [20]


def test_the_faster_group_gets_more_of_the_work():
    driver = Driver().add_worker("slow").add_worker("fast")
    for token_id in (1, 2):
        driver.submit([token_id] * 10, max_tokens=1)
    driver.take(Step)
    driver.now = 0.1
    driver.complete_step([0], "fast")
    driver.now = 1.0
    driver.complete_step([0], "slow")
    for token_id in range(3, 9):
        driver.submit([token_id] * 10, max_tokens=1)
    assert len(admitted_lengths(driver, "fast")) == 5
    assert len(admitted_lengths(driver, "slow")) == 1


def test_recovery_prefers_a_group_with_the_same_numerics():
    driver = Driver().add_worker()
    driver.submit([1] * 5)
    driver.take(Step)
    driver.complete_step([0])
    driver.add_worker("different", numerics_id="other").add_worker("same")
    driver.send("worker", MemberLeft(reason=""))
    (recovered,) = new_sequences(driver.take(Step, "same"))
    assert recovered.token_ids == [1] * 5 + [SAMPLED_TOKEN_ID]
