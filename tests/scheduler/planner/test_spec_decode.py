from tests.scheduler.driver import Driver
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.protocol.steps import Step


def drafting(**sizes):
    return Driver().worker("a", **{"max_draft_tokens": 4, "draft_rows": 16, **sizes})


def test_steps_in_flight_never_pass_the_limit_and_what_was_not_produced_is_allowed_again():
    driver = drafting()
    driver.submit([1], max_tokens=8)
    assert [step.max_draft_tokens for step in driver.take(Step)] == [{0: 4}, {0: 2}]
    driver.answer("a", 0, 0, num_draft_tokens={0: 4})
    assert [step.max_draft_tokens for step in driver.take(Step)] == [{0: 2}]


def test_drafts_end_where_the_cache_does():
    driver = drafting(num_blocks=1)
    driver.submit([1] * 12, max_tokens=None)
    assert [step.max_draft_tokens for step in driver.take(Step)] == [{}, {0: 2}]


def test_a_full_step_has_no_drafts():
    driver = drafting(draft_rows=2)
    for token in (1, 2):
        driver.submit([token])
    assert [step.max_draft_tokens for step in driver.take(Step)] == [{}, {}]


def test_drafts_get_a_block_when_there_are_some_to_spare():
    driver = drafting()
    driver.submit([1] * 14)
    second = driver.take(Step)[1]
    assert (second.max_draft_tokens, second.new_block_owners) == ({0: 4}, [0])


def test_nothing_is_preempted_for_drafts():
    driver = drafting(num_blocks=3)
    driver.submit([1] * 13)
    driver.submit([2] * 17)
    assert driver.take(Step)[1].max_draft_tokens == {0: 2, 1: 4}
    driver.answer("a", 0, 1)
    assert [(step.sequence_ids, step.removed_ids) for step in driver.take(Step)] == [([1], [])]
    driver.answer("a", 0, 1)
    assert [(step.sequence_ids, step.removed_ids) for step in driver.take(Step)] == [([0, 1], [])]


def test_a_stop_is_the_last_token_and_the_gateway_hears_of_the_drafts_first():
    driver = drafting()
    driver.submit([1])
    driver.take(MetricEvent)
    driver.answer("a", 0, 0, 0, stopped=[0], num_draft_tokens={0: 3})
    notice, tokens = driver.take(MetricEvent | Tokens)
    assert (notice.event, notice.num_draft_tokens, notice.num_accepted_tokens) == ("drafted", 3, 2)
    assert (tokens.attempts, tokens.finish_reasons) == ([0, 0, 0], {0: "stop"})
