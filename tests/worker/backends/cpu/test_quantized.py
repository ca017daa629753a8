"""Each quantized form on the cpu backend, against its weights and inputs multiplied in torch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.worker.backends.ops.harness import QUANTIZED_FORMS, cpu_device, randn, random_weight
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.weights.quantization.weight import CODE_BITS

OUT_FEATURES = 70
IN_FEATURES = 585  # two super-blocks and a short one, which ends within a group


@pytest.fixture(params=[*QUANTIZED_FORMS, ("int4", 128, "zeros"), ("int8", 64, "zeros")], ids=str)
def weight(request):
    torch.manual_seed(0)
    quant_type, group_size, params = request.param
    return random_weight(quant_type, OUT_FEATURES, IN_FEATURES, group_size, params=params)


def relative_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def as_the_kernels_round(x, weight):
    max_code = 32767 if weight.quant_type in ("int8", "iq4_nl") else 127
    step = min(weight.group_size, 32)
    steps = F.pad(x, (0, -IN_FEATURES % step)).unflatten(1, (-1, step))
    scales = steps.abs().amax(2, keepdim=True) * (1 / max_code)
    return ((steps * (1 / scales)).round() * scales).flatten(1)[:, :IN_FEATURES]


def test_the_product_is_that_of_the_rounded_inputs_with_the_same_bits_in_any_batch(tested, weight):
    x = torch.randn(15, IN_FEATURES)
    bias = randn(OUT_FEATURES)
    matrix = tested.backend.pack_matrix(weight, bias)
    whole = tested.backend.linear(x, matrix)
    assert relative_error(whole, F.linear(as_the_kernels_round(x, weight), weight.dequantize(), bias)) < 1e-5
    for num_rows in range(1, 9):
        assert torch.equal(tested.backend.linear(x[-num_rows:], matrix), whole[-num_rows:])


def test_precise_inputs_have_16_bits(tested, weight):
    backend = CpuBackend(cpu_device(), tested.backend.name.partition("/")[2], has_precise_inputs=True)
    x = randn(7, IN_FEATURES)
    matrix = backend.pack_matrix(weight, None)
    whole = backend.linear(x, matrix)
    assert relative_error(whole, x @ weight.dequantize().T) < 1e-4
    assert torch.equal(backend.linear(x[5:], matrix), whole[5:])


def test_the_largest_codes_do_not_overflow_a_sum(tested, weight):
    largest_code = 7 if weight.quant_type == "fp4" else (1 << CODE_BITS[weight.quant_type]) - 1
    weight = replace(weight, qweight=torch.full_like(weight.qweight, largest_code))
    x = torch.ones(6, IN_FEATURES)
    x[1::2] = -1
    matrix = tested.backend.pack_matrix(weight, None)
    for rows in (x, x[:2]):
        assert relative_error(tested.backend.linear(rows, matrix), rows @ weight.dequantize().T) < 1e-5


def test_a_row_reads_back_as_it_was_packed(tested, weight):
    every_row = torch.arange(OUT_FEATURES, dtype=torch.int32)
    rows = tested.backend.embed(every_row, tested.backend.pack_matrix(weight, None))
    assert relative_error(rows, weight.dequantize()) < 1e-6
