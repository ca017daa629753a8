"""Inputs that a sound model never gives, and that must still neither crash the worker nor reach another sequence."""

import pytest
import torch

from tests.worker.backends.ops.harness import randn, random_weight
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, RopeParams

WEIGHT_TYPES = [torch.bfloat16, "int4", "int8", "fp8"]


def extreme_values():
    """256 floats: one in each binade from 4 up, in either sign, and the infinities and NaNs."""
    magnitudes = 1.75 * 2.0 ** torch.arange(2, 128)
    return torch.cat([magnitudes, -magnitudes, torch.tensor([torch.inf, -torch.inf, torch.nan, -torch.nan])])


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES, ids=str)
def test_an_extreme_row_leaves_the_other_rows_of_a_linear_layer_alone(tested, weight_type):
    x = torch.stack([extreme_values(), randn(256)])
    weight = random_weight(weight_type, out_features=20, in_features=256, group_size=32)
    matrix = tested.backend.pack_matrix(weight, None)
    assert torch.equal(tested.backend.linear(x, matrix)[1:], tested.backend.linear(x[1:], matrix))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
def test_extreme_keys_and_values_do_not_reach_the_next_sequence_in_their_block(tested, kv_cache_dtype):
    backend = tested.backend
    heads = HeadConfig(num_heads=1, num_kv_heads=1, head_dim=256)

    def prefill(qkv, cache):
        batch = tested.batch(num_computed_tokens=[0], num_scheduled_tokens=[len(qkv)])
        backend.rope_and_cache(batch, qkv, RopeParams(), cache)
        return backend.paged_attention(batch, qkv, cache, AttentionParams(scale=0.1))

    used_cache = backend.allocate_kv_cache(1, heads, kv_cache_dtype)
    fresh_cache = backend.allocate_kv_cache(1, heads, kv_cache_dtype)
    prefill(extreme_values().repeat(16, 3), used_cache)
    qkv = randn(2, 3 * heads.head_dim)
    assert torch.equal(prefill(qkv, used_cache), prefill(qkv, fresh_cache))


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES, ids=str)
def test_a_linear_layer_over_no_rows_gives_no_rows(tested, weight_type):
    weight = random_weight(weight_type, out_features=20, in_features=64, group_size=32)
    out = tested.backend.linear(torch.empty(0, 64), tested.backend.pack_matrix(weight, None))
    assert out.shape == (0, 20)
