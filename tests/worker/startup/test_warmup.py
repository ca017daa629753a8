"""The warm-up's batches. `tests/gpu/` checks that they leave no kernel to compile."""

import itertools

import pytest

from tokenbus_worker.startup.limits import BatchLimits
from tokenbus_worker.startup.warmup import sweep_batches, sweep_sizes


@pytest.mark.parametrize("max_query_len", [1, 30, 5000])
def test_batches_reach_the_limits_and_keep_within_them(max_query_len):
    for max_batch_size, max_batch_tokens in itertools.product([1, 13, 256], [1, 7, 1000]):
        batches = sweep_batches(BatchLimits(max_batch_size, max_batch_tokens, max_spec_step_tokens=0), max_query_len)
        assert max(map(len, batches)) == min(max_batch_size, max_batch_tokens)
        assert max(map(sum, batches)) == min(max_batch_tokens, max_batch_size * max_query_len)
        assert max(map(max, batches)) == min(max_batch_tokens, max_query_len)
        assert min(map(min, batches)) == 1


@pytest.mark.parametrize("limit", [1, 16, 90, 256, 1000, 8192])
def test_sizes_have_every_power_of_two_class_with_and_without_a_factor_of_16(limit):
    def size_class(size):
        return (size - 1).bit_length(), size % 16 == 0

    assert set(map(size_class, sweep_sizes(limit))) == set(map(size_class, range(1, limit + 1)))
