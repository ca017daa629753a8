"""Rope, the KV cache and paged attention."""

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


@pytest.mark.parametrize(
    ("heads", "rotary_dim", "has_qk_norm", "kv_cache_dtype", "sliding_window", "softcap"),
    [
        (HeadConfig(6, 2, 24), 24, True, "auto", None, None),
        (HeadConfig(1, 1, 128), 128, False, "auto", 7, None),  # the window leaves a split out
        (HeadConfig(17, 1, 80), 20, True, "auto", None, None),
        (HeadConfig(2, 1, 256), 0, False, "int8", 66, 1.5),  # the window crosses from one split to the next
        (HeadConfig(4, 2, 40), 40, True, "fp8", None, None),
    ],
    ids=str,
)
def test_attention_over_mixed_batches_and_block_edges(
    assert_matches_reference, tested, reference, heads, rotary_dim, has_qk_norm, kv_cache_dtype, sliding_window, softcap
):
    slot_table = empty_slot_table()
    slot_table[:, MAX_SEQ_LEN : MAX_SEQ_LEN + BLOCKS_PER_SEQ] = torch.randperm(NUM_BLOCKS).view(NUM_SLOTS, -1)
    cos_sin_cache = random_cos_sin_cache(rotary_dim)
    q_norm_weight = randn(heads.head_dim) if has_qk_norm else None
    k_norm_weight = randn(heads.head_dim) if has_qk_norm else None
    params = AttentionParams(scale=heads.head_dim**-0.5, sliding_window=sliding_window, softcap=softcap)
    caches = {on: on.backend.allocate_kv_cache(NUM_BLOCKS, heads, kv_cache_dtype) for on in (tested, reference)}
    for tensor in caches[tested].tensors:
        tensor.fill_(99)  # what earlier sequences have left in a block must not reach the result

    def run_attention(on):
        batch = on.batch(num_computed_tokens, num_scheduled_tokens, slot_table)
        rope = RopeParams(
            cos_sin_cache=on.to_device(cos_sin_cache),
            q_norm_weight=on.to_device(q_norm_weight),
            k_norm_weight=on.to_device(k_norm_weight),
            epsilon=1e-6,
        )
        rotated_qkv = on.activations(qkv)
        on.backend.rope_and_cache(batch, rotated_qkv, rope, caches[on])
        out = on.backend.paged_attention(batch, rotated_qkv, caches[on], params)
        rotated_queries = rotated_qkv[:, : heads.num_heads * heads.head_dim]
        return out, rotated_queries

    num_computed_tokens = np.zeros(NUM_SLOTS, int)
    for num_scheduled_tokens in steps_for(tested, heads):
        qkv = randn(sum(num_scheduled_tokens), (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
        assert_matches_reference(run_attention, extra_tolerance=KV_CACHE_TOLERANCE[kv_cache_dtype])
        num_computed_tokens[: len(num_scheduled_tokens)] += num_scheduled_tokens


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
