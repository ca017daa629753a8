"""The weight format that only the cpu backend has: bf16 in 12 bits."""

import pytest
import torch

from tests.worker.backends.ops.harness import cpu_device, randn
from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets
from tokenbus_worker.backends.cpu.extension import load_kernels

OUT_FEATURES = 150
IN_FEATURES = 700


def sparse_bf16_weight(zero_fraction):
    """Its zeros lie far below their slab's largest weight, and so are outliers."""
    is_nonzero = torch.rand(OUT_FEATURES, IN_FEATURES) > zero_fraction
    return (randn(OUT_FEATURES, IN_FEATURES) * is_nonzero).bfloat16()


@pytest.mark.parametrize(("zero_fraction", "is_compressed"), [(0.003, True), (0.5, False)])
def test_bf16_in_12_bits_gives_the_same_bits_as_dense_weights(monkeypatch, zero_fraction, is_compressed):
    torch.manual_seed(0)
    weights = [sparse_bf16_weight(zero_fraction) for _ in range(2)]
    weights[1][3, :5] = torch.tensor([300, -1e-30, -0.0, 1e-40, -2e-5])
    weights[1][128:] *= 1e-36  # so small that their slabs have a base of 0
    matrix_indices = torch.tensor([1, 0] * 20, dtype=torch.int32)
    every_row = torch.arange(OUT_FEATURES, dtype=torch.int32)

    for instruction_set in instruction_sets():
        monkeypatch.setattr(load_kernels(instruction_set), "prefers_bf16_in_12_bits", lambda: True)
        backend = CpuBackend(cpu_device(), instruction_set)
        compressed = backend.pack_stack(weights)
        dense = backend.pack_stack([weight.float() for weight in weights])
        assert (compressed.weight.dtype == torch.uint8) == is_compressed
        for num_rows in (1, 4, 9, 40):
            x = randn(num_rows, IN_FEATURES)
            actual = backend.grouped_linear(x, compressed, matrix_indices[:num_rows])
            expected = backend.grouped_linear(x, dense, matrix_indices[:num_rows])
            assert torch.equal(actual, expected)
        assert torch.equal(backend.embed(every_row, backend.pack_matrix(weights[1], None)), weights[1].float())
