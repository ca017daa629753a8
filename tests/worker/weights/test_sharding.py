"""Slicing and fusing quantized weights."""

from dataclasses import replace

import pytest
import torch

from tests.gguf_blocks import random_gguf_weight
from tests.published import CONFIGS, in_features_for, quantize
from tests.worker.weights.helpers import assert_valid_layout, load_quantized, seeded_randn
from tokenbus_common.model.gguf.reader import QUANTIZED_TYPES
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.sharding import fuse_rows, select_columns, select_rows


def assert_dequantizes_to(weight, expected):
    assert_valid_layout(weight)
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("variant", CONFIGS)
def test_slicing_and_fusing_keep_the_exact_values(tmp_path, variant):
    original = seeded_randn(40, in_features_for(variant))
    original[3] = original[3].abs()  # This row's zeros are 0, which GPTQ stores as -1.
    _, expected = quantize(original, CONFIGS[variant])
    weight = load_quantized(tmp_path, variant, original)

    rows = select_rows(weight, [range(30, 37), range(2, 5)])
    assert_dequantizes_to(rows, torch.cat([expected[30:37], expected[2:5]]))

    assert select_columns(weight, range(original.shape[1])) is weight
    for start, stop in [(0, 84), (84, 168), (64, 128), (31, 32)]:
        assert_dequantizes_to(select_columns(weight, range(start, stop)), expected[:, start:stop])
    sliced_twice = select_columns(select_columns(weight, range(5, 150)), range(20, 99))
    assert_dequantizes_to(sliced_twice, expected[:, 25:104])

    (fused,) = fuse_rows([weight, select_rows(weight, [range(4)])])
    assert_dequantizes_to(fused, torch.cat([expected, expected[:4]]))


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_slicing_and_fusing_keep_a_gguf_type_and_its_exact_values(type_name):
    in_order = random_gguf_weight(type_name, 12, 768)
    permuted = replace(
        in_order, input_perm=torch.arange(768, dtype=torch.int32).view(2, 6, 64).transpose(0, 1).flatten()
    )
    for weight in (in_order, permuted):
        expected = weight.dequantize()
        for start, stop in [(0, 384), (384, 768), (256, 512), (31, 33), (250, 700)]:
            shard = select_columns(weight, range(start, stop))
            assert torch.equal(shard.dequantize(), expected[:, start:stop])
            assert shard.scales.dtype == weight.scales.dtype
        sliced_twice = select_columns(select_columns(weight, range(5, 600)), range(300, 595))
        assert torch.equal(sliced_twice.dequantize(), expected[:, 305:600])
        (fused,) = fuse_rows([weight, select_rows(weight, [range(7, 9), range(2)])])
        assert torch.equal(fused.dequantize(), torch.cat([expected, expected[7:9], expected[:2]]))

    aligned = select_columns(in_order, range(256, 640))
    assert aligned.input_perm is None
    assert aligned.qweight.shape == (12, 384)


def test_fusing_a_single_weight_copies_nothing(tmp_path):
    weight = load_quantized(tmp_path, "gptq", seeded_randn(8, 64))
    assert fuse_rows([weight])[0] is weight


def test_only_neighbours_of_one_layout_are_fused(tmp_path):
    original = seeded_randn(8, 64)
    gptq = load_quantized(tmp_path, "gptq", original)
    act_order = load_quantized(tmp_path, "gptq-act-order", original)
    unlike = [act_order, gptq, quantize_rtn(original, "int8"), original.half(), original]
    fused, *others = fuse_rows([gptq, gptq, *unlike])
    assert fused.shape == (16, 64)
    assert [id(weight) for weight in others] == [id(weight) for weight in unlike]
