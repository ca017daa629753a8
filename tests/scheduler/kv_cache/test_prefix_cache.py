import pytest

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.control import PROTOCOL, ClusterStatus, Hello, MemberLeft, Ready
from tokenbus_common.protocol.operator import CacheReset, ResetCache
from tokenbus_common.protocol.scheduling import Failed
from tokenbus_common.protocol.steps import Step


def starts(steps):
    return [join.num_computed_tokens for step in steps for join in step.new_sequences]


def test_an_evicted_prefix_comes_back_from_the_host_and_needs_no_second_copy():
    driver = Driver().worker("a", num_blocks=3, num_host_blocks=8)
    driver.serve([1] * 40)
    assert len(driver.serve([2] * 40)[0].swaps_out) == 2
    (step,) = driver.serve([1] * 40)
    assert (starts([step]), [block for _, block in step.swaps_in]) == ([32], step.new_sequences[0].block_table[:2])
    assert driver.serve([3] * 40)[0].swaps_out == []


def test_a_full_host_tier_keeps_what_the_step_swaps_in():
    driver = Driver().worker("a", num_blocks=3, num_host_blocks=2)
    driver.serve([1] * 40)
    driver.serve([2] * 40)
    (step,) = driver.serve([1] * 40)
    assert (len(step.swaps_in), step.swaps_out) == (2, [])


@pytest.mark.parametrize("states", [0, 12])
def test_a_preempted_sequence_resumes_from_the_host(states):
    driver = Driver().worker("a", num_blocks=6, num_host_blocks=8, num_state_slots=states)
    for token in (1, 2):
        driver.submit([token] * 20, max_tokens=76)
    steps = driver.finish()
    assert starts(steps)[-1] >= 32
    assert any(step.swaps_in for step in steps)


def test_a_prompt_is_cut_at_its_last_boundary_and_resumes_there():
    driver = Driver().worker("a", num_state_slots=12)
    first, second = driver.serve([1] * 40)
    ((place, snapshot),) = second.state_copies
    assert (first.num_scheduled_tokens, second.num_scheduled_tokens, place) == (
        [32],
        [8],
        first.new_sequences[0].state_slot,
    )
    (again,) = driver.serve([1] * 40)
    assert (starts([again]), again.state_copies) == ([32], [(snapshot, again.new_sequences[0].state_slot)])


def test_a_shared_prefix_gets_a_snapshot_the_second_time():
    driver = Driver().worker("a", num_state_slots=12)
    assert [starts(driver.serve([1] * 32 + [token] * 30)) for token in (2, 3, 4)] == [[0], [0], [32]]


def test_prompts_that_arrive_together_wait_for_one_snapshot():
    driver = Driver().worker("a", num_state_slots=12, max_batch_tokens=200)
    for _ in range(3):
        driver.submit([1] * 40)
    assert starts(driver.finish()) == [0, 32, 32]


def test_a_prompt_that_was_cut_does_not_hold_a_younger_stream_up():
    driver = Driver().worker("a", num_state_slots=12)
    driver.serve([1] * 16 + [2] * 20)
    driver.submit([1] * 16 + [3] * 150)
    driver.submit([4])
    assert [step.num_scheduled_tokens for step in driver.take(Step)] == [[16, 1], [1, 63]]


def test_a_reply_keeps_one_snapshot_from_which_the_next_turn_resumes():
    driver = Driver().worker("a", num_state_slots=12)
    driver.serve([1] * 20, max_tokens=70)
    assert driver.core.membership.groups["a"].cache.states.pool.usage().cached == 2
    assert starts(driver.serve([1] * 20 + [7] * 70 + [2] * 10)) == [80]


def test_adapters_share_no_blocks():
    driver = Driver().worker("a")
    joins = [driver.serve([1] * 20, adapter=adapter)[0].new_sequences[0] for adapter in (None, 0, 1, 0)]
    assert [(join.adapter_index, join.num_computed_tokens) for join in joins] == [(None, 0), (0, 0), (1, 0), (0, 16)]


def test_a_tenant_cannot_pass_for_an_adapter():
    driver = Driver().worker("a")
    assert starts(driver.serve([1] * 20, tenant="xa") + driver.serve([1] * 20, tenant="x", adapter=0)) == [0, 0]


def test_an_unknown_adapter_is_refused():
    driver = Driver().worker("a")
    driver.submit([1], adapter=2)
    assert [failed.code for failed in driver.take(Failed)] == ["invalid_request"]


@pytest.mark.parametrize("states", [0, 12])
def test_a_reset_forgets_both_tiers(states):
    driver = Driver().worker("a", num_blocks=3, num_host_blocks=8, num_state_slots=states)
    for token in (1, 2):
        driver.serve([token] * 40)
    driver.send("operator", ResetCache())
    assert [answer.num_blocks for answer in driver.take(CacheReset, "operator")] == [4]
    assert [starts(driver.serve([token] * 40)) for token in (2, 1, 1)] == [[0], [0], [32]]


def test_a_sequence_that_runs_through_a_reset_offers_nothing():
    driver = Driver().worker("a")
    driver.submit([1] * 10, max_tokens=40)
    driver.mail += driver.core.tick(0)
    driver.send("operator", ResetCache())
    driver.finish()
    assert (driver.core.sequences, driver.core.membership.groups["a"].pool.usage().cached) == ({}, 0)


def test_an_operator_gets_the_roster_and_is_not_in_it():
    driver = Driver().worker("a")
    driver.send("operator", Hello(protocol=PROTOCOL, role="operator", host="", pid=0), Ready())
    (roster,) = driver.take(ClusterStatus, "operator")
    assert {member.role for member in roster.members} == {"scheduler", "gateway", "detokenizer", "worker"}
    driver.send("operator", MemberLeft(reason=""))
    assert "operator" not in driver.core.membership.members
