"""When a worker may go on for several decode steps, and what the scheduler does meanwhile."""

import pytest

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.protocol.steps import Step

MULTI_STEP_SECONDS = 4


def complete_after(driver, seconds, sampled_ids, **fields):
    """Returns the steps that the result brings about."""
    driver.now += seconds
    driver.complete_step(sampled_ids, **fields)
    return driver.take(Step)


def start_decoding(seconds_per_step=1, max_tokens=40, **capacity):
    """Complete a sequence's prefill and its first decode. Returns the driver and the steps that are then in flight."""
    driver = Driver().add_worker(multi_step_seconds=MULTI_STEP_SECONDS, **capacity)
    driver.submit([1] * 5, max_tokens)
    assert [step.max_steps for step in driver.take(Step)] == [1, 1]
    steps = complete_after(driver, seconds_per_step, [0]) + complete_after(driver, seconds_per_step, [0])
    return driver, steps


@pytest.mark.parametrize(("seconds_per_step", "max_steps"), [(0.01, [16]), (1, [4]), (2, [2]), (2.1, [1, 1])])
def test_a_multi_step_has_the_steps_that_fit_in_its_time_and_none_follows_it(seconds_per_step, max_steps):
    _, steps = start_decoding(seconds_per_step)
    assert [step.max_steps for step in steps] == max_steps


def test_the_time_of_a_multi_step_is_shared_among_its_steps():
    driver, _ = start_decoding()
    (step,) = complete_after(driver, 2, [0] * 4, num_steps=4)
    assert step.max_steps == 8
    assert step.num_lookahead_tokens == {0: 7}


def test_a_multi_step_ends_at_max_tokens():
    driver, (step,) = start_decoding(max_tokens=5)
    assert step.max_steps == 3
    assert complete_after(driver, 3, [0] * 3, num_steps=3) == []
    assert driver.take(Tokens)[-1].finish_reasons == {0: "length"}


def test_a_new_request_cuts_a_multi_step_short_and_has_its_first_token_in_a_step_of_its_own():
    driver, _ = start_decoding()
    driver.submit([2] * 3)
    (prefill,) = driver.take(Step)
    assert prefill.num_scheduled_tokens == [1, 3]
    assert prefill.max_steps == 1
    (decode,) = complete_after(driver, 1, [0], num_steps=1)
    assert decode.max_steps == 1
    (multi_step,) = complete_after(driver, 1, [0, 1])
    assert multi_step.num_lookahead_tokens == {0: 3, 1: 3}


def test_a_multi_step_takes_only_spare_blocks():
    _, (step,) = start_decoding(seconds_per_step=0.01, max_tokens=None, num_blocks=2)
    assert step.new_blocks == []
    assert step.max_steps == 10  # positions 6 to 15


def test_each_step_may_have_drafts_and_only_those_count_as_accepted():
    driver, (step,) = start_decoding(max_draft_tokens=2, draft_rows=8)
    assert step.num_lookahead_tokens == {0: 11}
    complete_after(driver, 4, [0] * 5, num_steps=4, num_draft_tokens={0: 3}, stopped_ids=[0])
    drafted = MetricEvent(attempt=0, event="drafted", num_draft_tokens=3, num_accepted_tokens=1)
    assert driver.take(MetricEvent)[-1] == drafted
