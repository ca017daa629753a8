"""Round-to-nearest quantization."""

import pytest

from tests.worker.weights.helpers import assert_valid_layout, seeded_randn
from tokenbus_worker.weights.quantization.rtn import quantize_rtn


def expand_groups(per_group, weight):
    """[out_features, num_groups] to [out_features, in_features]."""
    return per_group.float().repeat_interleave(weight.group_size, dim=1)[:, : weight.in_features]


@pytest.mark.parametrize(("quant_type", "num_codes"), [("int8", 256), ("int4", 16)])
@pytest.mark.parametrize(("shape", "group_size"), [((1, 1), 64), ((7, 33), 64), ((64, 380), 128), ((3, 1030), 128)])
def test_every_weight_gets_the_nearest_code(quant_type, num_codes, shape, group_size):
    original = seeded_randn(*shape)
    weight = quantize_rtn(original, quant_type)
    assert_valid_layout(weight)
    assert weight.shape == shape
    assert weight.group_size == group_size

    error = (weight.dequantize() - original).abs()
    assert error.norm() < 1.8 / num_codes * original.norm()
    scales = expand_groups(weight.scales, weight)
    zeros = expand_groups(weight.zeros, weight)
    for code in range(num_codes):
        error_with_code = (scales * (code - zeros) - original).abs()
        assert (error <= error_with_code + 1e-5).all()
