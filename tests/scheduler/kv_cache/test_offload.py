"""CPU offload: which blocks a step swaps out and in."""

import pytest

from tests.scheduler.driver import Driver, num_cached_tokens


def test_an_evicted_prefix_comes_back_from_the_host_and_needs_no_second_copy():
    driver = Driver().add_worker(num_blocks=3, num_host_blocks=8)
    driver.serve([1] * 40)
    (evicting,) = driver.serve([2] * 40)
    assert len(evicting.swaps_out) == 2

    (restoring,) = driver.serve([1] * 40)
    assert num_cached_tokens([restoring]) == [32]
    assert [block for _, block in restoring.swaps_in] == restoring.new_sequences[0].block_table[:2]

    (evicting_again,) = driver.serve([3] * 40)
    assert evicting_again.swaps_out == []


def test_a_full_host_keeps_what_the_step_swaps_in():
    driver = Driver().add_worker(num_blocks=3, num_host_blocks=2)
    driver.serve([1] * 40)
    driver.serve([2] * 40)
    (step,) = driver.serve([1] * 40)
    assert len(step.swaps_in) == 2
    assert step.swaps_out == []


@pytest.mark.parametrize("num_state_slots", [0, 12])
def test_a_preempted_sequence_resumes_from_the_host(num_state_slots):
    driver = Driver().add_worker(num_blocks=6, num_host_blocks=8, num_state_slots=num_state_slots)
    for token_id in (1, 2):
        driver.submit([token_id] * 20, max_tokens=76)
    steps = driver.run_until_idle()
    assert num_cached_tokens(steps)[-1] >= 32
    assert any(step.swaps_in for step in steps)
