"""Round-to-nearest quantization at load time."""

import pytest
import torch

from tests.worker.weights.helpers import assert_valid_layout, seeded_randn
from tokenbus_worker.weights.quantization import rtn
from tokenbus_worker.weights.quantization.rtn import quantize_rtn

NUM_CODES = {"int8": 256, "int4": 16}
INT4_GROUP_SIZE = 32


def expand_groups(per_group, weight):
    """[out_features, num_groups] to [out_features, in_features]."""
    return per_group.float().repeat_interleave(weight.group_size, dim=1)[:, : weight.in_features]


@pytest.mark.parametrize(("quant_type", "max_relative_error"), [("int8", 0.007), ("int4", 0.077)])
@pytest.mark.parametrize(
    ("shape", "int8_group_size"), [((1, 1), 64), ((7, 33), 64), ((64, 380), 128), ((3, 1030), 128)]
)
def test_every_weight_gets_the_nearest_code_whatever_the_chunk_size(
    monkeypatch, quant_type, max_relative_error, shape, int8_group_size
):
    original = seeded_randn(*shape)
    weight = quantize_rtn(original, quant_type)
    assert torch.equal(original, seeded_randn(*shape)), "the input was changed"
    assert_valid_layout(weight)
    assert weight.shape == shape
    assert weight.group_size == (int8_group_size if quant_type == "int8" else INT4_GROUP_SIZE)

    error = (weight.dequantize() - original).abs()
    assert error.norm() < max_relative_error * original.norm()
    scales = expand_groups(weight.scales, weight)
    zeros = expand_groups(weight.zeros, weight)
    for code in range(NUM_CODES[quant_type]):
        error_with_code = (scales * (code - zeros) - original).abs()
        assert (error <= error_with_code + 1e-5).all()

    monkeypatch.setattr(rtn, "CPU_CHUNK_WEIGHTS", 1000)
    assert torch.equal(quantize_rtn(original, quant_type).dequantize(), weight.dequantize())


@pytest.mark.parametrize(("quant_type", "max_relative_error"), [("int8", 0.01), ("int4", 0.15)])
def test_constant_tiny_and_huge_groups_are_quantized(quant_type, max_relative_error):
    row = seeded_randn(128)
    constant_rows = [torch.full_like(row, value) for value in (0, 3.3, -6e4)]
    nearly_constant_row = 100 + row / 1e3
    scaled_rows = [row * factor for factor in (1e-5, 1e-30, 1e5)]
    original = torch.stack([*constant_rows, nearly_constant_row, *scaled_rows])

    dequantized = quantize_rtn(original, quant_type).dequantize()
    assert not dequantized[0].any()
    row_errors = (dequantized - original).abs().amax(1)
    assert (row_errors <= max_relative_error * original.abs().amax(1) + 1e-7).all()

    beyond_fp16 = row[None] * 1e37
    assert quantize_rtn(beyond_fp16, quant_type).dequantize().isfinite().all()
