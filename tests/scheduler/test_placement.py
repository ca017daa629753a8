"""Which group a sequence is assigned to."""

import itertools

import pytest

from tests.scheduler.driver import SAMPLED_TOKEN_ID, Driver, new_sequences
from tokenbus_common.protocol.control import MemberLeft
from tokenbus_common.protocol.steps import Step

GPU = {"seconds_per_step": 0.01, "seconds_per_token": 0.00003}
TOKEN_IDS = itertools.count(100)  # A prompt of a new token has no cached prefix.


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
    for token_id in range(3, 11):
        driver.submit([token_id] * 20, max_tokens=1)
    driver.tick()
    assert driver.group("fast").assigned.free_slots == 1
    assert driver.group("slow").assigned.free_slots == 7


def test_recovery_prefers_a_group_with_the_same_numerics():
    driver = Driver().add_worker()
    driver.submit([1] * 5)
    driver.take(Step)
    driver.complete_step([0])
    driver.add_worker("different", numerics_id="other").add_worker("same")
    driver.send("worker", MemberLeft(reason=""))
    (recovered,) = new_sequences(driver.take(Step, "same"))
    assert recovered.token_ids == [1] * 5 + [SAMPLED_TOKEN_ID]


def run_timed(driver, worker, prompt_lengths, seconds_per_step, seconds_per_token):
    """Serve prompts of these lengths in turn, each in one step, while `worker` is the only group with a free slot."""
    groups = driver.scheduler.membership.groups.values()
    others = {group: group.assigned.free_slots for group in groups if group.name != worker}
    for group in others:
        group.assigned.free_slots = 0
    for length in prompt_lengths:
        driver.submit([next(TOKEN_IDS)] * length, max_tokens=1)
        (step,) = driver.take(Step, worker)
        driver.now += seconds_per_step + seconds_per_token * length
        driver.complete_step(step.sequence_ids, worker)
    for group, free_slots in others.items():
        group.assigned.free_slots = free_slots


def two_large_groups(*names):
    driver = Driver()
    for name in names:
        driver.add_worker(name, num_blocks=1000, max_batch_tokens=2048)
    return driver


@pytest.mark.parametrize("quiet_lengths", [[1] * 40, [1, 300] * 4 + [1] * 100], ids=["slope unknown", "slope known"])
def test_large_steps_do_not_make_a_busy_gpu_look_faster_than_an_equal_quiet_one(quiet_lengths):
    driver = two_large_groups("busy", "quiet")
    run_timed(driver, "quiet", quiet_lengths, **GPU)
    run_timed(driver, "busy", [256, 700] * 10, **GPU)
    driver.submit([1] * 500)
    driver.submit([2] * 500)
    assert admitted_lengths(driver, "busy") == [500]
    assert admitted_lengths(driver, "quiet") == [500]


def test_a_short_prompt_goes_where_steps_are_quick_and_a_long_one_where_tokens_are():
    driver = two_large_groups("cpu", "gpu")
    run_timed(driver, "cpu", [1, 100] * 4, seconds_per_step=0.002, seconds_per_token=0.0005)
    run_timed(driver, "gpu", [1, 100] * 4, **GPU)
    driver.submit([1] * 4, max_tokens=1)
    driver.submit([2] * 500, max_tokens=1)
    assert admitted_lengths(driver, "cpu") == [4]
    assert admitted_lengths(driver, "gpu") == [500]
