"""The part that measures the device's ceilings: the rates of a large copy and of a large matmul."""

import time
from collections.abc import Callable
from statistics import median

import torch

from benchmarks.gpu.results import Figure, PartContext, Result, Unit

NUM_SAMPLES = 5
NUM_REPEATS = 10  # within a sample


def rate(operation: Callable[[], torch.Tensor], amount: float, unit: Unit) -> Figure:
    """`amount` is the work of one operation. Reading an element of the result waits for the device."""
    operation().view(-1)[0].item()  # A warm-up.
    samples = []
    for _ in range(NUM_SAMPLES):
        start_time = time.perf_counter()
        for _ in range(NUM_REPEATS):
            result = operation()
        result.view(-1)[0].item()
        samples.append(amount * NUM_REPEATS / (time.perf_counter() - start_time))
    return Figure(value=median(samples), unit=unit, samples=samples)


def copy_rate(size: int, device: str) -> Figure:
    """It counts the bytes that are read and those that are written."""
    source, target = torch.randn(2, 8, size, size, device=device, dtype=torch.bfloat16)
    return rate(lambda: target.copy_(source), 2 * source.nbytes / 1e9, "GB/s")


def matmul_rate(size: int, device: str) -> Figure:
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    return rate(lambda: left @ right, 2 * size**3 / 1e12, "TFLOP/s")


def main() -> None:
    context = PartContext.from_command_line()
    size, device = (64, "cpu") if context.rehearsal_backend else (8192, "cuda")
    for name, measure in {"ceilings/copy": copy_rate, "ceilings/bf16-matmul": matmul_rate}.items():
        if context.pattern.search(name):
            context.record(Result(name=name, status="passed", figure=measure(size, device)))


if __name__ == "__main__":
    main()
