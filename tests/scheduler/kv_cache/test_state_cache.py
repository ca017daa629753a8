"""Where a hybrid model's recurrent state is snapshotted, and who resumes from a snapshot."""

from tests.scheduler.driver import SAMPLED_TOKEN_ID, Driver, num_cached_tokens
from tokenbus_common.protocol.steps import Step


def hybrid_driver(**capacity):
    return Driver().add_worker(num_state_slots=12, **capacity)


def test_a_prefill_is_cut_at_its_last_block_boundary_and_the_same_prompt_resumes_there():
    driver = hybrid_driver()
    first, second = driver.serve([1] * 40)
    assert first.num_scheduled_tokens == [32]
    assert second.num_scheduled_tokens == [8]
    ((source_slot, snapshot_slot),) = second.state_copies
    assert source_slot == first.new_sequences[0].state_slot

    (again,) = driver.serve([1] * 40)
    assert num_cached_tokens([again]) == [32]
    assert again.state_copies == [(snapshot_slot, again.new_sequences[0].state_slot)]


def test_a_shared_prefix_gets_a_snapshot_the_second_time():
    driver = hybrid_driver()
    steps = []
    for token_id in (2, 3, 4):
        steps += driver.serve([1] * 32 + [token_id] * 30)
    assert num_cached_tokens(steps) == [0, 0, 32]


def test_prompts_that_arrive_together_wait_for_one_snapshot():
    driver = hybrid_driver(max_batch_tokens=200)
    for _ in range(3):
        driver.submit([1] * 40)
    assert num_cached_tokens(driver.run_until_idle()) == [0, 32, 32]


def test_a_prefill_that_was_cut_does_not_hold_a_younger_decode_up():
    driver = hybrid_driver()
    driver.serve([1] * 16 + [2] * 20)
    driver.submit([1] * 16 + [3] * 150)
    driver.submit([4])
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[16, 1], [1, 63]]


def test_a_reply_keeps_one_snapshot_from_which_the_next_turn_resumes():
    driver = hybrid_driver()
    driver.serve([1] * 20, max_tokens=70)
    pool = driver.group().cache.state_cache.pool
    assert pool.usage().cached - len(pool._expendable_blocks) == 2  # The other is the prompt's.
    next_turn = [1] * 20 + [SAMPLED_TOKEN_ID] * 70 + [2] * 10
    assert num_cached_tokens(driver.serve(next_turn)) == [80]
