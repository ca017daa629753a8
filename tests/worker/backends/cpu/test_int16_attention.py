"""Attention over the int16 KV cache, which is the default for 16-bit checkpoints, against attention in fp64."""

import pytest
import torch
import torch.nn.functional as F

from tests.worker.backends.ops.harness import MAX_SEQ_LEN, empty_slot_table, randn
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, RopeParams

NUM_TOKENS = 300  # two splits
NUM_BLOCKS = 19
TOLERANCE = 1e-3  # of a row's relative error


def attend(tested, heads, qkv, chunk_sizes=(NUM_TOKENS,), sliding_window=None):
    backend = tested.backend
    cache = backend.allocate_kv_cache(NUM_BLOCKS, heads, "auto")
    assert cache.keys.dtype == torch.int16
    for tensor in cache.tensors:
        tensor.fill_(99)  # what earlier sequences have left in a block must not reach the result
    slot_table = empty_slot_table()
    slot_table[0, MAX_SEQ_LEN : MAX_SEQ_LEN + NUM_BLOCKS] = torch.randperm(NUM_BLOCKS)
    params = AttentionParams(scale=heads.head_dim**-0.5, sliding_window=sliding_window)
    outputs = []
    num_computed_tokens = 0
    for chunk in qkv.split(chunk_sizes):
        batch = tested.batch([num_computed_tokens], [len(chunk)], slot_table)
        activations = tested.activations(chunk)
        backend.rope_and_cache(batch, activations, RopeParams(), cache)
        outputs.append(backend.paged_attention(batch, activations, cache, params))
        num_computed_tokens += len(chunk)
    return torch.cat(outputs)


def attend_in_fp64(heads, qkv, sliding_window=None):
    by_head = qkv.double().view(NUM_TOKENS, -1, heads.head_dim).transpose(0, 1)
    queries, keys, values = by_head.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads])
    is_visible = torch.ones(NUM_TOKENS, NUM_TOKENS, dtype=torch.bool).tril().triu(1 - (sliding_window or NUM_TOKENS))
    out = F.scaled_dot_product_attention(queries, keys, values, attn_mask=is_visible, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def max_relative_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def random_qkv(heads):
    return randn(NUM_TOKENS, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)


@pytest.mark.parametrize(
    ("heads", "sliding_window"),
    [(HeadConfig(6, 2, 24), None), (HeadConfig(1, 1, 128), 7), (HeadConfig(17, 1, 80), None)],
    ids=str,
)
def test_attention_is_close_to_fp64_and_has_the_same_bits_in_any_chunking(tested, heads, sliding_window):
    qkv = random_qkv(heads)
    whole = attend(tested, heads, qkv, sliding_window=sliding_window)
    assert max_relative_error(whole, attend_in_fp64(heads, qkv, sliding_window)) < TOLERANCE
    assert torch.equal(whole, attend(tested, heads, qkv, [1, 2, 14, 238, 1, 1, 5, 37, 1], sliding_window))


@pytest.mark.parametrize("head_dim", [16, 512])
def test_the_largest_sums_do_not_overflow(tested, head_dim):
    """Queries that are parallel to the keys give the largest scores. Equal weights and values give the largest sums."""
    heads = HeadConfig(1, 1, head_dim)
    qkv = torch.ones(NUM_TOKENS, 3 * head_dim)
    assert max_relative_error(attend(tested, heads, qkv), attend_in_fp64(heads, qkv)) < TOLERANCE


def test_keys_with_a_large_bias_lose_no_more_than_they_would_in_fp16(tested):
    """Qwen2's keys have a few channels of some hundreds."""
    heads = HeadConfig(1, 1, 128)
    qkv = random_qkv(heads)
    qkv[:, heads.head_dim : heads.head_dim + 4] += 200
    expected = attend_in_fp64(heads, qkv)
    fp16_error = (attend_in_fp64(heads, qkv.half()) - expected).norm()
    assert (attend(tested, heads, qkv) - expected).norm() < fp16_error
