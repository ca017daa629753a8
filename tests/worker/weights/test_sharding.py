"""Slicing and fusing quantized weights."""

import pytest
import torch

from tests.published import CONFIGS, quantize
from tests.worker.weights.helpers import assert_valid_layout, load_quantized, seeded_randn
from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.sharding import concat_rows, select_columns, select_rows


def assert_dequantizes_to(weight, expected):
    assert_valid_layout(weight)
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("variant", CONFIGS)
def test_slicing_and_fusing_keep_the_exact_values(tmp_path, variant):
    original = seeded_randn(40, 168)
    original[3] = original[3].abs()  # This row's zeros are 0, which GPTQ stores as -1.
    _, expected = quantize(original, CONFIGS[variant])
    weight = load_quantized(tmp_path, variant, original)

    rows = select_rows(weight, [range(30, 37), range(2, 5)])
    assert_dequantizes_to(rows, torch.cat([expected[30:37], expected[2:5]]))

    assert select_columns(weight, range(168)) is weight
    for start, stop in [(0, 84), (84, 168), (64, 128), (31, 32)]:
        assert_dequantizes_to(select_columns(weight, range(start, stop)), expected[:, start:stop])
    sliced_twice = select_columns(select_columns(weight, range(5, 150)), range(20, 99))
    assert_dequantizes_to(sliced_twice, expected[:, 25:104])

    fused = concat_rows([weight, select_rows(weight, [range(4)])])
    assert_dequantizes_to(fused, torch.cat([expected, expected[:4]]))


def test_fusing_a_single_weight_copies_nothing(tmp_path):
    weight = load_quantized(tmp_path, "gptq", seeded_randn(8, 64))
    assert concat_rows([weight]) is weight


def test_weights_with_different_quantization_cannot_be_fused(tmp_path):
    original = seeded_randn(8, 64)
    gptq = load_quantized(tmp_path, "gptq", original)
    act_order = load_quantized(tmp_path, "gptq-act-order", original)
    with pytest.raises(FatalError, match="act-order"):
        concat_rows([gptq, act_order])
    with pytest.raises(FatalError, match="int4 and int8"):
        concat_rows([gptq, quantize_rtn(original, "int8")])


def test_a_quantized_weight_is_dequantized_to_fuse_with_an_unquantized_one(tmp_path):
    quantized = load_quantized(tmp_path, "gptq-act-order", seeded_randn(8, 64))
    unquantized = seeded_randn(2, 64).half()
    expected = torch.cat([quantized.dequantize().half(), unquantized])
    assert torch.equal(concat_rows([quantized, unquantized]), expected)
