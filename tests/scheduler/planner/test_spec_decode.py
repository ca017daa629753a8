"""How many draft tokens a step allows, and what becomes of them."""

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.protocol.steps import Step


def speculating_driver(draft_rows=16, **capacity):
    return Driver().add_worker(max_draft_tokens=4, draft_rows=draft_rows, **capacity)


def allowed_drafts(driver):
    return [step.num_lookahead_tokens for step in driver.take(Step)]


def test_drafts_in_flight_never_pass_max_tokens_and_rejected_positions_are_allowed_again():
    driver = speculating_driver()
    driver.submit([1], max_tokens=8)
    assert allowed_drafts(driver) == [{0: 4}, {0: 2}]
    driver.complete_step([0, 0], num_draft_tokens={0: 4})
    assert allowed_drafts(driver) == [{0: 2}]


def test_drafts_end_where_the_kv_cache_does():
    driver = speculating_driver(num_blocks=1)
    driver.submit([1] * 12, max_tokens=None)
    assert allowed_drafts(driver) == [{}, {0: 2}]


def test_a_large_step_has_no_drafts():
    driver = speculating_driver(draft_rows=2)
    for token_id in (1, 2):
        driver.submit([token_id])
    assert allowed_drafts(driver) == [{}, {}]


def test_drafts_get_a_block_when_there_are_some_to_spare():
    driver = speculating_driver()
    driver.submit([1] * 14)
    _, second = driver.take(Step)
    assert second.num_lookahead_tokens == {0: 4}
    assert second.new_block_owners == [0]


def test_nothing_is_preempted_for_drafts():
    driver = speculating_driver(num_blocks=3)
    driver.submit([1] * 13)
    driver.submit([2] * 17)
    assert allowed_drafts(driver)[1] == {0: 2, 1: 4}
    for expected_ids in ([1], [0, 1]):
        driver.complete_step([0, 1])
        (step,) = driver.take(Step)
        assert step.sequence_ids == expected_ids
        assert step.removed_ids == []


def test_a_stop_token_is_the_last_and_the_gateway_hears_of_the_drafts_first():
    driver = speculating_driver()
    driver.submit([1])
    driver.take(MetricEvent)
    driver.complete_step([0, 0, 0], stopped_ids=[0], num_draft_tokens={0: 3})
    event, tokens = driver.take(MetricEvent | Tokens)
    assert event == MetricEvent(attempt=0, event="drafted", num_draft_tokens=3, num_accepted_tokens=2)
    assert tokens.attempts == [0, 0, 0]
    assert tokens.finish_reasons == {0: "stop"}
