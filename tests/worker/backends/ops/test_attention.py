"""Rope, the KV cache and paged attention."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.worker.backends.ops.harness import MAX_SEQ_LEN, NUM_SLOTS, SLOT_WIDTH, empty_slot_table, randn
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, RopeParams

# A key that lies halfway between two 8-bit codes may round to either.
KV_CACHE_TOLERANCE = {"auto": 0, "int8": 8e-3, "fp8": 4e-2}
BLOCKS_PER_SEQ = 20
NUM_BLOCKS = NUM_SLOTS * BLOCKS_PER_SEQ
NUM_POSITIONS = 320


def steps_for(tested, heads):
    """Each sequence's number of tokens in each step."""
    if not tested.is_interpreted:
        return [[270, 16, 15, 1], [1, 1, 1, 1], [3, 17, 1, 31], [1, 1, 1, 1], [1], [2]]
    if heads.head_dim in (24, 256):
        return [[70, 2], [1, 1], [3, 1, 2], [1]]  # Triton's splits are of 64 positions or fewer
    return [[17], [1, 1], [2]]


def random_cos_sin_cache(rotary_dim):
    angles = torch.rand(NUM_POSITIONS, rotary_dim // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1) if rotary_dim else None


@dataclass(frozen=True)
class Case:
    heads: HeadConfig
    rotary_dim: int
    kv_cache_dtype: str = "auto"
    norms: str = ""  # those of "q", "k" and "v" that have one
    sliding_window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    has_q_scales: bool = False
    is_bidirectional: bool = False


CASES = {
    "plain": Case(HeadConfig(6, 2, 24), 24, norms="qk"),
    "window-that-leaves-a-split-out": Case(HeadConfig(1, 1, 128), 128, sliding_window=7),
    "partial-rope": Case(HeadConfig(17, 1, 80), 20, norms="qk"),
    "window-across-splits": Case(HeadConfig(2, 1, 256), 0, "int8", sliding_window=66, softcap=1.5),
    "fp8": Case(HeadConfig(4, 2, 40), 40, "fp8", norms="qkv"),
    "sinks-and-scaled-queries": Case(HeadConfig(4, 2, 24), 24, has_sinks=True, has_q_scales=True, sliding_window=69),
    "bidirectional": Case(HeadConfig(2, 2, 24), 0, is_bidirectional=True),
    "latent": Case(HeadConfig(19, 1, 40, is_latent=True), 8),
    "latent-in-int8": Case(HeadConfig(3, 1, 24, is_latent=True), 8, "int8"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_over_mixed_batches_and_block_edges(assert_matches_reference, tested, reference, case):
    heads = case.heads
    slot_table = empty_slot_table()
    slot_table[:, MAX_SEQ_LEN : MAX_SEQ_LEN + BLOCKS_PER_SEQ] = torch.randperm(NUM_BLOCKS).view(NUM_SLOTS, -1)
    rope_tensors = {
        "cos_sin_cache": random_cos_sin_cache(case.rotary_dim),
        "q_scales": torch.rand(NUM_POSITIONS) + 0.5 if case.has_q_scales else None,
        **{f"{part}_norm_weight": randn(heads.head_dim) for part in case.norms},
    }
    sinks = 2 + randn(heads.num_heads) if case.has_sinks else None
    caches = {on: on.backend.allocate_kv_cache(NUM_BLOCKS, heads, case.kv_cache_dtype) for on in (tested, reference)}
    for tensor in caches[tested].tensors:
        tensor.fill_(99)  # what earlier sequences have left in a block must not reach the result

    def run_attention(on):
        batch = on.batch(num_computed_tokens, num_scheduled_tokens, slot_table)
        rope = RopeParams(epsilon=1e-6, **{name: on.to_device(tensor) for name, tensor in rope_tensors.items()})
        params = AttentionParams(
            heads.head_dim**-0.5, case.sliding_window, case.softcap, on.to_device(sinks), case.is_bidirectional
        )
        rotated_qkv = on.activations(qkv)
        on.backend.rope_and_cache(batch, rotated_qkv, rope, caches[on])
        return on.backend.paged_attention(batch, rotated_qkv, caches[on], params), rotated_qkv[:, : heads.q_size]

    extra_tolerance = KV_CACHE_TOLERANCE[case.kv_cache_dtype]
    num_computed_tokens = np.zeros(NUM_SLOTS, int)
    for num_scheduled_tokens in steps_for(tested, heads):
        qkv = randn(sum(num_scheduled_tokens), heads.qkv_size)
        assert_matches_reference(run_attention, extra_tolerance=extra_tolerance)
        num_computed_tokens[: len(num_scheduled_tokens)] += num_scheduled_tokens

    # Queries alone read what the last step has cached.
    num_computed_tokens[: len(num_scheduled_tokens)] -= num_scheduled_tokens
    qkv = randn(len(qkv), heads.q_size)
    assert_matches_reference(run_attention, extra_tolerance=extra_tolerance)


def test_blocks_that_have_left_the_window_are_not_read(tested):
    heads = HeadConfig(2, 1, 16)
    slot_table = empty_slot_table()
    slot_table[0, MAX_SEQ_LEN : MAX_SEQ_LEN + 3] = torch.arange(3)
    cache = tested.backend.allocate_kv_cache(3, heads, "auto")
    qkv = tested.activations(randn(40, heads.qkv_size))
    tested.backend.rope_and_cache(tested.batch([0], [40], slot_table), qkv, RopeParams(), cache)

    def attend():
        params = AttentionParams(scale=1.0, sliding_window=20)
        return tested.backend.paged_attention(tested.batch([35], [5], slot_table), qkv[35:], cache, params)

    expected = attend().clone()
    for tensor in cache.tensors:
        tensor[0] = torch.nan if tensor.is_floating_point() else 99
    assert torch.equal(attend(), expected)


def test_a_latent_cache_holds_one_vector_for_a_token(tested):
    def cache_bytes(is_latent):
        cache = tested.backend.allocate_kv_cache(1, HeadConfig(8, 1, 576, is_latent), "int8")
        return sum(tensor.nbytes for tensor in cache.tensors)

    assert cache_bytes(is_latent=False) - cache_bytes(is_latent=True) == 16 * 576


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_8_bit_caches_round_to_the_nearest_code_and_ties_to_even(tested, reference, kv_cache_dtype):
    if kv_cache_dtype == "fp8":
        levels = torch.arange(127).byte().view(torch.float8_e4m3fn).float()
    else:
        levels = torch.arange(1.0, 128)
    ties = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([levels, ties, torch.zeros(3)])  # their maximum is the largest code, so their scale is 1
    qkv = torch.stack([values, -values, values * 0]).repeat(1, 3)
    num_seqs = len(qkv)
    heads = HeadConfig(num_heads=1, num_kv_heads=1, head_dim=len(values))
    slot_table = torch.arange(num_seqs, dtype=torch.int32)[:, None].repeat(1, SLOT_WIDTH)  # sequence i has block i

    def stored_values(on):
        """A sequence's first token attends only to itself, so its output is its value as the cache holds it."""
        batch = on.batch([0] * num_seqs, [1] * num_seqs, slot_table)
        cache = on.backend.allocate_kv_cache(num_seqs, heads, kv_cache_dtype)
        device_qkv = on.activations(qkv)
        on.backend.rope_and_cache(batch, device_qkv, RopeParams(), cache)
        return on.backend.paged_attention(batch, device_qkv, cache, AttentionParams(scale=1e-6)).float().cpu()

    torch.testing.assert_close(stored_values(tested), stored_values(reference), rtol=1e-3, atol=0)
