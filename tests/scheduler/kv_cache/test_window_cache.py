"""When the blocks of sliding-window layers are taken, given back and reused."""

from tests.scheduler.driver import Driver, new_sequences, num_cached_tokens
from tokenbus_common.protocol.scheduling import Failed, MetricEvent
from tokenbus_common.protocol.steps import Step


def window_driver(**capacity):
    return Driver().add_worker(**{"sliding_window": 20, "num_window_blocks": 12, **capacity})


def test_a_sequence_holds_a_window_and_a_chunk_however_long_it_is():
    driver = window_driver(num_window_blocks=50, max_batch_tokens=32)
    pool = driver.group().cache.window_cache.pool
    driver.submit(list(range(600)), max_tokens=1)
    most_used = 0
    while driver.take(Step):
        most_used = max(most_used, pool.usage().used)
        driver.complete_step([])
    assert driver.group().pool.usage().used == 38
    assert most_used == 4


def test_a_sequence_longer_than_the_pool_runs_without_preemption():
    driver = window_driver(num_window_blocks=4)
    steps = driver.serve(list(range(100)), max_tokens=100)
    assert sum(sum(step.num_scheduled_tokens) for step in steps) == 199
    assert "preempted" not in [event.event for event in driver.take(MetricEvent)]


def test_a_pool_that_is_smaller_than_a_window_limits_the_length():
    driver = window_driver(sliding_window=100, num_window_blocks=4)
    driver.submit(list(range(70)))
    (failed,) = driver.take(Failed)
    assert "a KV cache of 64" in failed.message


def test_a_hit_needs_only_the_last_window_of_its_prefix():
    driver = window_driver()
    prompt = list(range(500))
    driver.serve(prompt)
    (again,) = new_sequences(driver.serve([*prompt, 1, 2]))
    assert again.num_computed_tokens == 496
    assert again.first_window_block == 29
    assert len(again.window_block_table) == 3
    # The full-attention layers still have this shorter prefix, but its window has been evicted.
    assert num_cached_tokens(driver.serve(prompt[:100])) == [0]


def test_the_middle_of_a_prompt_does_not_evict_the_last_window_of_another():
    driver = window_driver(num_blocks=200, num_window_blocks=24)
    prompts = [[token_id] * 501 for token_id in range(3)]
    for prompt in prompts:
        driver.serve(prompt)
    assert [num_cached_tokens(driver.serve([*prompt, 1, 2])) for prompt in prompts] == [[496]] * 3


def test_the_window_at_the_end_of_a_shared_prefix_is_kept_from_its_second_use_on():
    driver = window_driver(num_blocks=200, num_window_blocks=24)
    hits = [num_cached_tokens(driver.serve([9] * 96 + [token_id] * 500)) for token_id in range(3)]
    assert hits == [[0], [0], [96]]


def test_the_first_decode_releases_the_blocks_of_the_last_chunk():
    driver = window_driver(max_batch_tokens=200)
    driver.submit(list(range(145)), max_tokens=20)
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[145], [1]]
    assert driver.group().cache.window_cache.pool.usage().used == 3


def test_an_evicted_window_comes_back_from_the_host():
    driver = window_driver(num_host_blocks=50)
    driver.serve(list(range(500)))
    first, *_ = driver.serve(list(range(100)))
    assert num_cached_tokens([first]) == [96]
    assert len(first.window_swaps_in) == 2


def test_no_sequence_is_admitted_past_a_prefill_that_waits_for_blocks():
    driver = window_driver(num_window_blocks=5, max_batch_tokens=200)
    driver.submit(list(range(300)))
    driver.submit([1])
    assert [step.sequence_ids for step in driver.take(Step)] == [[0], [0]]
