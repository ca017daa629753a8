"""How free memory is divided among the weights, the KV cache and the state cache."""

import pytest

from tests.worker.workers import start_new_worker
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.startup.limits import BatchLimits
from tokenbus_worker.startup.memory import (
    BlockCounts,
    CacheEntrySizes,
    StateCacheSize,
    count_blocks,
    count_blocks_by_kind,
    size_state_cache,
)

ENTRY_SIZES = CacheEntrySizes(block_bytes=10, state_bytes=100)


def test_weights_that_do_not_fit_are_refused_with_the_figures(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuDevice, "room", lambda *_: 1000)
    with pytest.raises(FatalError, match=r"does not fit.* GiB.*--tensor-parallel"):
        start_new_worker(tiny_model)


@pytest.mark.parametrize(
    ("free_bytes", "default_bytes", "max_seq_len", "expected_blocks"),
    [(10_000, 2000, 16, 20), (10_000, 2000, 800, 50), (1100, 2000, 800, 10), (10_000, None, 16, 99)],
)
def test_the_default_kv_cache_grows_for_one_full_sequence_but_never_past_free_memory(
    free_bytes, default_bytes, max_seq_len, expected_blocks
):
    num_blocks = count_blocks(
        block_bytes=100,
        free_bytes=free_bytes,
        default_bytes=default_bytes,
        max_seq_len=max_seq_len,
        kv_cache_tokens=None,
    )
    assert num_blocks == expected_blocks


def count_by_kind(entry_sizes, free_bytes, max_seq_len=32768, kv_cache_tokens=None):
    limits = BatchLimits(max_batch_size=4, max_batch_tokens=160, max_spec_step_tokens=0)
    return count_blocks_by_kind(
        entry_sizes,
        limits,
        free_bytes=free_bytes,
        default_bytes=None,
        max_seq_len=max_seq_len,
        kv_cache_tokens=kv_cache_tokens,
    )


@pytest.mark.parametrize(
    ("free_bytes", "kv_cache_tokens", "expected"),
    [(1000, None, (49, 49)), (10_000, None, (898, 100)), (10_000, 160, (10, 10)), (10_000, 8000, (500, 100))],
)
def test_window_layers_get_as_many_blocks_as_the_others_until_they_have_no_use_for_more(
    free_bytes, kv_cache_tokens, expected
):
    entry_sizes = CacheEntrySizes(block_bytes=20, state_bytes=0, window_block_bytes=10, sliding_window=128)
    assert count_by_kind(entry_sizes, free_bytes, kv_cache_tokens=kv_cache_tokens) == BlockCounts(*expected)


def test_a_model_of_window_layers_alone_holds_a_sequence_longer_than_its_cache():
    entry_sizes = CacheEntrySizes(block_bytes=10, state_bytes=0, window_block_bytes=10, sliding_window=128)
    counts = count_by_kind(entry_sizes, free_bytes=1000)
    assert counts.num_window_blocks == 99
    assert counts.num_blocks * BLOCK_SIZE >= 32768


def test_an_explicit_kv_cache_that_does_not_fit_is_refused():
    with pytest.raises(FatalError, match="--kv-cache-tokens"):
        count_blocks(block_bytes=100, free_bytes=1000, default_bytes=None, max_seq_len=16, kv_cache_tokens=160)


@pytest.mark.parametrize(("free_bytes", "num_slots", "max_batch_size"), [(10**6, 136, 64), (2000, 9, 6), (600, 2, 1)])
def test_the_state_cache_always_leaves_a_slot_for_a_snapshot(free_bytes, num_slots, max_batch_size):
    size = size_state_cache(ENTRY_SIZES, free_bytes, max_batch_size=64, kv_cache_tokens=None)
    assert size == StateCacheSize(num_slots, max_batch_size)


def test_the_state_cache_takes_what_an_explicit_kv_cache_leaves():
    def size_beside(num_blocks):
        return size_state_cache(ENTRY_SIZES, 2000, max_batch_size=64, kv_cache_tokens=num_blocks * BLOCK_SIZE)

    assert size_beside(149) == StateCacheSize(num_slots=4, max_batch_size=2)
    with pytest.raises(FatalError, match=r"state cache does not fit.*--kv-cache-tokens"):
        size_beside(180)
    with pytest.raises(FatalError, match="KV cache does not fit"):
        size_beside(200)


def test_more_swap_space_than_the_host_has_is_refused(tiny_model):
    with pytest.raises(FatalError, match="--swap-space is 60000 GiB"):
        start_new_worker(tiny_model, swap_space=60000)
