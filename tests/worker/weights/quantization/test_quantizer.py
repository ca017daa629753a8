"""What --quantize does to a matrix."""

import pytest
import torch

from tests.worker.weights.helpers import seeded_randn
from tokenbus_worker.weights.quantization import quantizer
from tokenbus_worker.weights.quantization.quantizer import Quantizer
from tokenbus_worker.weights.quantization.search import quantize_by_search
from tokenbus_worker.weights.quantization.weight import CODE_BITS


def relative_error(weight, original):
    return (weight.dequantize() - original).norm() / original.norm()


def bits_per_weight(weight):
    parameters = [tensor for name, tensor in weight.row_tensors().items() if name != "qweight"]
    return CODE_BITS[weight.quant_type] + 8 * sum(tensor.nbytes for tensor in parameters) / weight.qweight.numel()


@pytest.mark.parametrize(("mode", "max_error"), [("int8", 0.007), ("int4", 0.077)])
@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (200, 380), (3, 1030)])
def test_any_shape_is_quantized(mode, max_error, shape):
    original = seeded_randn(*shape)
    weight = Quantizer(mode).linear(original)
    assert torch.equal(original, seeded_randn(*shape)), "the input was changed"
    assert weight.shape == shape
    assert weight.qweight.max().item() < 2 ** CODE_BITS[mode]
    assert relative_error(weight, original) < max_error


def test_int4_takes_4_625_bits_and_two_more_for_an_embedding():
    original = seeded_randn(64, 512)
    assert bits_per_weight(Quantizer("int4").linear(original)) == 4.625
    embedding = Quantizer("int4").embedding(original)
    assert bits_per_weight(embedding) == 6.625
    assert relative_error(embedding, original) < 0.019


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_the_number_of_threads_changes_no_bit(monkeypatch, request, mode):
    monkeypatch.setattr(quantizer, "CPU_CHUNK_WEIGHTS", 1 << 16)
    torch_threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(torch_threads))
    original = seeded_randn(333, 1100).bfloat16()
    results = []
    for num_threads in (1, 3):
        torch.set_num_threads(num_threads)
        results.append(Quantizer(mode, num_threads).linear(original).dequantize())
        assert torch.get_num_threads() == num_threads
    assert torch.equal(*results)


@pytest.mark.parametrize(("mode", "max_error"), [("int8", 0.01), ("int4", 0.15)])
def test_constant_tiny_and_huge_groups_are_quantized(mode, max_error):
    row = seeded_randn(128)
    constant_rows = [torch.full_like(row, value) for value in (0, 3.3, -6e4)]
    nearly_constant_row = 100 + row / 1e3
    scaled_rows = [row * factor for factor in (1e-5, 1e-30, 1e5)]
    original = torch.stack([*constant_rows, nearly_constant_row, *scaled_rows])

    dequantized = Quantizer(mode).linear(original).dequantize()
    assert not dequantized[0].any()
    row_errors = (dequantized - original).abs().amax(1)
    assert (row_errors <= max_error * original.abs().amax(1) + 1e-7).all()

    assert not Quantizer(mode).linear(torch.zeros(64, 64)).dequantize().any()
    beyond_fp16 = seeded_randn(64, 128) * 1e37
    assert Quantizer(mode).linear(beyond_fp16).dequantize().isfinite().all()


def test_int4_protects_a_large_input_that_only_some_rows_reveal():
    """As in a fused qkv_proj, where the rows of v_proj have small weights for such inputs."""
    large_inputs = [5, 100, 301]
    original = seeded_randn(384, 512)
    original[320:, large_inputs] /= 6
    x = seeded_randn(50, 512)
    x[:, large_inputs] *= 50

    def output_error(weight):
        return (x @ (weight.dequantize() - original).T).norm()

    unweighted = quantize_by_search(original, "int4", importance=torch.ones(512))
    assert output_error(Quantizer("int4").linear(original)) < 0.4 * output_error(unweighted)


def test_int4_protects_the_nearly_constant_columns_of_an_lm_head():
    """GPT-2 has such columns, and their inputs are a hundred times as large as the others."""
    large_inputs = [36, 430, 496]
    original = seeded_randn(300, 512)
    original[:, large_inputs] = original[:, large_inputs] / 100 - 2

    def column_error(weight):
        return (weight.dequantize() - original)[:, large_inputs].norm()

    unweighted = quantize_by_search(original, "int6", importance=torch.ones(512))
    assert column_error(Quantizer("int4").embedding(original)) < 0.5 * column_error(unweighted)


@pytest.mark.parametrize("factor", [0, 0.01, 0.15])
def test_unused_columns_that_look_important_cost_the_others_little(factor):
    original = seeded_randn(128, 512)
    original[:, ::16] *= factor
    assert relative_error(Quantizer("int4").linear(original), original) < 0.09
