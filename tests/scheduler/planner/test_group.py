"""Continuous batching: what a group's steps contain."""

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.steps import Step


def test_two_steps_are_in_flight_and_no_more():
    driver = Driver().add_worker()
    driver.submit([1] * 5)
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[5], [1]]
    assert driver.take(Step) == []
    driver.complete_step([0])
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[1]]


def test_a_long_prefill_is_chunked_behind_the_decodes():
    driver = Driver().add_worker()
    driver.submit([1] * 5)
    driver.submit([2] * 150)
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[5, 59], [1, 63]]


def test_the_youngest_sequence_is_preempted():
    driver = Driver().add_worker(num_blocks=3)
    for token_id in (1, 2):
        driver.submit([token_id] * 16, max_tokens=20)
    _, second = driver.take(Step)
    assert second.sequence_ids == [0]
    assert second.removed_ids == [1]
