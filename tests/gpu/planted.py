"""Kernels and workers with one fault each, which the checks on the stand-in GPU must find."""

from unittest import mock

import torch
import triton
import triton.language as tl

from tests.gpu.cases import CASES
from tests.gpu.kernel_faults import find_faults
from tests.gpu.serving import serve_case
from tests.gpu.stand_in import CARDS, stand_in_gpu
from tokenbus_worker.sampling.sampler import Sampler


@triton.jit
def planted_matmul_kernel(
    x_ptr, out_ptr, num_tiles, ROWS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr
):  # fmt: skip
    rows = tl.arange(0, ROWS)
    depths = tl.arange(0, DEPTH)
    acc = tl.zeros((ROWS, ROWS), tl.float32)
    for tile in range(num_tiles):
        tile_ptr = x_ptr + tile * 2 * ROWS * DEPTH
        left = tl.load(tile_ptr + rows[:, None] * DEPTH + depths[None, :])
        right = tl.load(tile_ptr + (ROWS + rows[None, :]) * DEPTH + depths[:, None])
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    tl.store(out_ptr + rows[:, None] * ROWS + rows[None, :], acc)


def matmul_faults(capability, dtype=torch.bfloat16, rows=64, depth=32, num_programs=1, **options):
    with stand_in_gpu(capability, compiles=False) as device:
        x = torch.empty(1, dtype=dtype, device=device.place)
        precision = "ieee" if dtype == torch.float32 else None
        planted_matmul_kernel[1, num_programs](x, x.float(), 3, rows, depth, precision, **options)
    [kernel] = device.driver.kernels
    return find_faults(kernel.compile(), CARDS[capability])


def serve_with_no_warm_up():
    """Returns the kernels that compile late."""
    with mock.patch("tokenbus_worker.startup.load.warm_up_encoder"):
        return serve_case(CASES["bert"], 90, num_random_waves=0).late_kernels


def serve_with_index_from_host():
    """The sampler indexes with a list where a request wants a watermark."""
    sample = Sampler.sample

    def planted_sample(sampler, logits, sequences, *arguments):
        if any(sequence.sampling.watermark for sequence in sequences):
            logits[[0]]
        return sample(sampler, logits, sequences, *arguments)

    with mock.patch.object(Sampler, "sample", planted_sample), mock.patch("tokenbus_worker.startup.load.warm_up"):
        serve_case(CASES["llama-eager"], 90, num_random_waves=0)
