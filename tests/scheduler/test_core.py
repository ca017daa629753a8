"""How the scheduler accepts, queues, ends and recovers requests."""

import pytest

from tests.model_info import MODEL_INFO, with_adapters
from tests.scheduler.driver import RECOVERY_TIMEOUT, Driver, new_sequences
from tokenbus_common.protocol.control import MemberLeft
from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.scheduling import Cancel, Failed
from tokenbus_common.protocol.steps import Step

IMAGES = [PromptImage(digest="x", start=1, end=11, num_tokens=10)]


def test_a_request_that_can_never_fit_is_refused_at_once():
    driver = Driver().add_worker(num_blocks=2)
    driver.submit([1] * 30, min_tokens=3)
    (failed,) = driver.take(Failed)
    assert failed.code == "invalid_request"
    assert failed.message.startswith("prompt is too long: 30 tokens > 29 maximum")
    assert "KV cache of 32" in failed.message


def test_an_unknown_adapter_is_refused():
    driver = Driver().add_worker()
    driver.submit([1], adapter=with_adapters(a="unknown").model.adapters[0])
    assert [failed.code for failed in driver.take(Failed)] == ["invalid_request"]


def test_a_lower_priority_number_starts_sooner():
    driver = Driver().add_worker(max_batch_size=1)
    driver.submit([1], priority=0)
    driver.submit([2], priority=-5)
    driver.submit([3], priority=3)
    assert [new.token_ids for new in new_sequences(driver.take(Step))] == [[2]]


@pytest.mark.parametrize("max_tokens", [None, 2, 32000])
@pytest.mark.parametrize("output", [[], [1] * 11], ids=["new", "resumed"])
def test_a_reply_ends_where_the_kv_cache_does(max_tokens, output):
    driver = Driver().add_worker(num_blocks=2)
    driver.submit([1] * (31 - len(output)), max_tokens and max_tokens + len(output), output=output)
    assert len(driver.take(Step)) == 1
    driver.complete_step([0])
    assert driver.take(Tokens)[0].finish_reasons == {0: "length"}


def test_max_tokens_past_the_context_is_cut_to_fit():
    driver = Driver().add_worker(num_blocks=MODEL_INFO.max_total_tokens)
    driver.serve([1] * (MODEL_INFO.max_total_tokens - 3), max_tokens=32000)
    assert [tokens.finish_reasons for tokens in driver.take(Tokens)] == [{}, {}, {0: "length"}]


def test_a_request_without_max_tokens_moves_on_when_it_outgrows_a_small_group():
    driver = Driver().add_worker("small", num_blocks=2).add_worker("large")
    driver.submit([1] * 31, max_tokens=None)
    assert len(driver.take(Step, "small")) == 1
    driver.complete_step([0], "small")
    assert driver.take(Tokens)[0].finish_reasons == {}
    (moved,) = new_sequences(driver.take(Step, "large"))
    assert len(moved.token_ids) == 32


def test_a_cancel_frees_the_blocks_and_a_late_result_is_dropped():
    driver = Driver().add_worker()
    driver.submit([1] * 20)
    driver.take(Step)
    driver.send("gateway", Cancel(attempt=0))
    driver.complete_step([0])
    assert driver.take(Tokens) == []
    assert driver.group().pool.usage().used == 0


def test_a_request_that_only_a_lost_group_could_hold_waits_and_then_fails():
    driver = Driver().add_worker("large").add_worker("small", num_blocks=2)
    driver.submit([1] * 100)
    driver.take(Step)
    driver.send("large", MemberLeft(reason=""))
    assert driver.take(Failed) == []
    driver.now = RECOVERY_TIMEOUT + 1
    assert [failed.code for failed in driver.take(Failed)] == ["unavailable"]


def test_a_new_request_waits_for_a_large_group_that_is_restarting():
    driver = Driver().add_worker("large").add_worker("small", num_blocks=2)
    driver.send("large", MemberLeft(reason=""))
    driver.submit([1] * 100)
    assert driver.take(Failed) == []
    driver.add_worker("restarted")
    assert driver.take(Step, "restarted")


def test_images_wait_for_the_only_vision_encoder_while_it_restarts():
    driver = Driver().add_worker("vision", num_image_tokens=100).add_worker("text")
    driver.submit([1] * 20, images=IMAGES)
    driver.take(Step)
    driver.send("vision", MemberLeft(reason=""))
    assert driver.take(Failed) == []
    driver.add_worker("restarted", num_image_tokens=100)
    (step,) = driver.take(Step, "restarted")
    assert [order.digest for order in step.image_update.new_images] == ["x"]


def test_images_are_refused_at_once_after_a_vision_encoder_has_stayed_away():
    driver = Driver().add_worker("vision", num_image_tokens=100).add_worker("text")
    driver.send("vision", MemberLeft(reason=""))
    driver.submit([1] * 20, images=IMAGES)
    driver.tick()
    driver.now = RECOVERY_TIMEOUT - 1
    driver.add_worker("more text")  # It must not put the deadline off.
    assert driver.take(Failed) == []
    driver.now = RECOVERY_TIMEOUT + 1
    (failed,) = driver.take(Failed)
    assert failed.message.startswith("no worker with a vision encoder")
    driver.submit([1] * 20, images=IMAGES)
    assert [failed.attempt for failed in driver.take(Failed)] == [1]


def test_only_a_resumed_stream_waits_for_a_vision_encoder_that_this_scheduler_has_not_seen():
    driver = Driver().add_worker("text")
    driver.submit([1] * 20, images=IMAGES, output=[7])
    driver.submit([1] * 20, images=IMAGES)
    driver.now = RECOVERY_TIMEOUT / 2  # Past the wait for workers that join again.
    assert [failed.attempt for failed in driver.take(Failed)] == [1]
    driver.add_worker("vision", num_image_tokens=100)
    assert driver.take(Step, "vision")
