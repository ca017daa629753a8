"""Which requests share cached blocks, and what a reset of the prefix cache does."""

import pytest

from tests.scheduler.driver import Driver, new_sequences, num_cached_tokens
from tests.simulation.toy_model import WELCOME
from tokenbus_common.protocol.operator import CacheReset, ResetCache
from tokenbus_common.protocol.steps import Step


def test_requests_that_arrive_together_compute_their_prefix_once():
    driver = Driver().add_worker()
    for last_token_id in (2, 3):
        driver.submit([1] * 40 + [last_token_id])
    first, second = driver.take(Step)[0].new_sequences
    assert first.num_computed_tokens == 0
    assert second.num_computed_tokens == 32
    assert second.block_table[:2] == first.block_table[:2]


def test_a_prompt_that_is_wholly_cached_still_computes_its_last_block():
    driver = Driver().add_worker()
    driver.submit([1] * 32)
    driver.submit([1] * 32)
    assert driver.take(Step)[0].num_scheduled_tokens == [32, 16]


def test_neither_another_tenant_nor_a_request_for_prompt_logprobs_uses_the_cache():
    driver = Driver().add_worker(max_batch_tokens=200)
    for fields in ({}, {}, {"tenant": "other"}, {"echo": True, "logprobs": 0}):
        driver.submit([1] * 20, **fields)
    assert num_cached_tokens(driver.take(Step)) == [0, 16, 0, 0]


def test_adapters_share_no_blocks():
    driver = Driver().add_worker()
    first, second = WELCOME.model.adapters
    steps = []
    for adapter in (None, first, second, first):
        steps += driver.serve([1] * 20, adapter=adapter)
    assert [new.adapter_index for new in new_sequences(steps)] == [None, 0, 1, 0]
    assert num_cached_tokens(steps) == [0, 0, 0, 16]


def test_only_requests_with_the_same_cache_salt_and_tenant_share_blocks():
    driver = Driver().add_worker()
    steps = []
    for tenant, cache_salt in [("", None), ("", "a"), ("", "b"), ("a", None), ("a", "a"), ("", "a")]:
        steps += driver.serve([1] * 20, tenant=tenant, cache_salt=cache_salt)
    assert num_cached_tokens(steps) == [0, 0, 0, 0, 0, 16]


def test_a_tenant_cannot_pass_for_an_adapter():
    driver = Driver().add_worker()
    steps = driver.serve([1] * 20, tenant="xa")
    steps += driver.serve([1] * 20, tenant="x", adapter=WELCOME.model.adapters[0])  # This adapter's digest is "a".
    assert num_cached_tokens(steps) == [0, 0]


@pytest.mark.parametrize("num_state_slots", [0, 12])
def test_a_reset_forgets_the_device_and_the_host(num_state_slots):
    driver = Driver().add_worker(num_blocks=3, num_host_blocks=8, num_state_slots=num_state_slots)
    for token_id in (1, 2):
        driver.serve([token_id] * 40)
    driver.send("operator", ResetCache())
    assert driver.take(CacheReset, "operator") == [CacheReset(num_blocks=4)]
    assert num_cached_tokens(driver.serve([2] * 40)) == [0]
    assert num_cached_tokens(driver.serve([1] * 40)) == [0]
    assert num_cached_tokens(driver.serve([1] * 40)) == [32]


def test_a_sequence_that_runs_through_a_reset_caches_nothing():
    driver = Driver().add_worker()
    driver.submit([1] * 10, max_tokens=40)
    driver.tick()
    driver.send("operator", ResetCache())
    driver.run_until_idle()
    assert not driver.scheduler.sequences
    assert driver.group().pool.usage().cached == 0
