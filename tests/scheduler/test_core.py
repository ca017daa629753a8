from tests.scheduler.driver import Driver
from tokenbus_common.protocol.control import Evict, MemberLeft
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.scheduling import Cancel, Failed
from tokenbus_common.protocol.steps import Step


def test_two_steps_are_in_flight_and_no_more():
    driver = Driver().worker("a")
    driver.submit([1] * 5)
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[5], [1]]
    assert driver.take(Step) == []
    driver.answer("a", 0)
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[1]]


def test_a_long_prompt_comes_in_chunks_behind_running_streams():
    driver = Driver().worker("a")
    driver.submit([1] * 5)
    driver.submit([2] * 150)
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[5, 59], [1, 63]]


def test_requests_that_arrive_together_compute_their_prefix_once():
    driver = Driver().worker("a")
    for last in (2, 3):
        driver.submit([1] * 40 + [last])
    first, second = driver.take(Step)[0].new_sequences
    assert (first.num_computed_tokens, second.num_computed_tokens, second.block_table[:2]) == (
        0,
        32,
        first.block_table[:2],
    )


def test_a_prompt_that_is_wholly_cached_still_computes_its_last_block():
    driver = Driver().worker("a")
    driver.submit([1] * 32)
    driver.submit([1] * 32)
    assert driver.take(Step)[0].num_scheduled_tokens == [32, 16]


def test_the_youngest_gives_its_blocks_back():
    driver = Driver().worker("a", num_blocks=3)
    for token in (1, 2):
        driver.submit([token] * 16, max_tokens=20)
    _, second = driver.take(Step)
    assert (second.sequence_ids, second.removed_ids) == ([0], [1])


def test_a_request_that_can_never_fit_is_refused_at_once():
    driver = Driver().worker("a", num_blocks=2)
    driver.submit([1] * 30, max_tokens=3)
    (failed,) = driver.take(Failed)
    assert (failed.code, "33 tokens" in failed.message, "holds 32" in failed.message) == ("invalid_request", True, True)


def test_a_reply_with_no_limit_of_its_own_ends_where_the_cache_does():
    driver = Driver().worker("a", num_blocks=2)
    driver.submit([1] * 31, max_tokens=None)
    assert len(driver.take(Step)) == 1
    driver.answer("a", 0)
    assert driver.take(Tokens)[0].finish_reasons == {0: "length"}


def test_a_cancel_frees_the_blocks_and_a_late_result_is_dropped():
    driver = Driver().worker("a")
    driver.submit([1] * 20)
    driver.take(Step)
    driver.send("gateway", Cancel(attempt=0))
    driver.answer("a", 0)
    assert (driver.take(Tokens), driver.core.membership.groups["a"].pool.usage().used) == ([], 0)


def test_a_request_goes_to_the_idle_group_unless_its_prefix_is_on_the_busy_one():
    driver = Driver().worker("a", max_batch_tokens=200).worker("b")
    driver.submit([1] * 100)
    driver.take(Step)
    driver.answer("a", 0)
    driver.answer("a", 0)
    driver.submit([1] * 100 + [5])
    driver.submit([2] * 20)
    joined = {
        name: [len(join.token_ids) for step in driver.take(Step, name) for join in step.new_sequences] for name in "ab"
    }
    assert joined == {"a": [101], "b": [20]}


def test_the_faster_group_gets_more_of_the_work():
    driver = Driver().worker("slow").worker("fast")
    for token in (1, 2):
        driver.submit([token] * 10, max_tokens=1)
    driver.take(Step)
    for driver.now, name in ((0.1, "fast"), (1.0, "slow")):
        driver.answer(name, 0)
    for token in range(3, 9):
        driver.submit([token] * 10, max_tokens=1)
    assert [len(driver.take(Step, name)[0].new_sequences) for name in ("fast", "slow")] == [5, 1]


def test_recovery_prefers_a_group_with_the_same_numerics_id():
    driver = Driver().worker("a")
    driver.submit([1] * 5)
    driver.take(Step)
    driver.answer("a", 0)
    driver.worker("unlike", numerics_id="other").worker("like")
    driver.send("a", MemberLeft(reason=""))
    assert driver.take(Step, "like")[0].new_sequences[0].token_ids == [1] * 5 + [7]


def test_a_stream_that_only_a_lost_group_could_hold_waits_and_then_fails():
    driver = Driver().worker("large").worker("small", num_blocks=2)
    driver.submit([1] * 100)
    driver.take(Step)
    driver.send("large", MemberLeft(reason=""))
    assert driver.take(Failed) == []
    driver.now = 61
    assert [failed.code for failed in driver.take(Failed)] == ["unavailable"]


def test_a_worker_with_other_weights_is_refused_for_good():
    driver = Driver()
    driver.offer("a", weights_digest="other")
    assert [(each.final, "weights differ" in each.reason) for each in driver.take(Evict)] == [(True, True)]


def test_the_other_ranks_of_a_lost_one_are_sent_off():
    driver = Driver()
    for rank in range(2):
        driver.offer(f"rank{rank}", group="g", rank=rank, world_size=2)
    driver.send("rank1", MemberLeft(reason=""))
    assert [each.final for each in driver.take(Evict, "rank0")] == [False]


def test_a_reply_with_no_limit_starts_on_a_small_group_and_moves_on_when_it_outgrows_it():
    driver = Driver().worker("small", num_blocks=2).worker("large")
    driver.submit([1] * 31, max_tokens=None)
    assert len(driver.take(Step, "small")) == 1
    driver.answer("small", 0)
    assert (driver.take(Tokens)[0].finish_reasons, len(driver.take(Step, "large")[0].new_sequences[0].token_ids)) == (
        {},
        32,
    )


def test_a_new_request_waits_for_a_large_group_that_is_restarting():
    driver = Driver().worker("large").worker("small", num_blocks=2)
    driver.send("large", MemberLeft(reason=""))
    driver.submit([1] * 100)
    assert driver.take(Failed) == []
    assert driver.worker("back").take(Step, "back")


def test_neither_another_tenant_nor_a_prompt_that_is_scored_uses_the_cache():
    driver = Driver().worker("a", max_batch_tokens=200)
    for fields in ({}, {}, {"tenant": "other"}, {"echo": True, "logprobs": 0}):
        driver.submit([1] * 20, **fields)
    assert [join.num_computed_tokens for join in driver.take(Step)[0].new_sequences] == [0, 16, 0, 0]


def test_a_lower_priority_number_starts_sooner():
    driver = Driver().worker("a", max_batch_size=1)
    for priority in (0, -5, 3):
        driver.submit([priority + 10], priority=priority)
    assert driver.take(Step)[0].new_sequences[0].token_ids == [5]
