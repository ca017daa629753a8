"""Continuous batching: what a group's steps contain."""

import pytest

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.scheduling import MetricEvent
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


@pytest.mark.parametrize("num_state_slots", [0, 12])
@pytest.mark.parametrize(
    ("priorities", "victim"), [((5, 0, 0), 0), ((0, 0, -1), 1), ((0, 3, 1), 1), ((2, 2, 2), 2), ((-1, 0, 0), 2)]
)
def test_the_youngest_of_the_least_urgent_is_preempted(priorities, victim, num_state_slots):
    driver = Driver().add_worker(num_blocks=5, num_state_slots=num_state_slots)
    steps = []

    def complete_oldest_step():
        driver.complete_step(steps[-2].sequence_ids)
        steps.extend(driver.take(Step))

    # Each is admitted a step after the one before, and is a token longer, so all need a second block in one step.
    driver.submit([0] * 8, max_tokens=20, priority=priorities[0])
    steps.extend(driver.take(Step))
    for token_id in (1, 2):
        driver.submit([token_id] * (9 + token_id), max_tokens=20, priority=priorities[token_id])
        complete_oldest_step()
    while not steps[-1].removed_ids:
        complete_oldest_step()
    assert steps[-1].removed_ids == [victim]
    assert victim not in steps[-1].sequence_ids
    assert [event.attempt for event in driver.take(MetricEvent) if event.event == "preempted"] == [victim]


def test_an_urgent_prefill_does_not_hold_a_decode_up():
    driver = Driver().add_worker()
    driver.submit([1] * 5)
    driver.tick()
    driver.submit([2] * 150, priority=-1)
    driver.complete_step([0])
    driver.complete_step([0])
    assert [step.num_scheduled_tokens for step in driver.take(Step)[2:]] == [[1, 63], [1, 63]]
