"""The backends under test, the reference, and the comparison between them."""

import pytest
import torch

from tests.worker.backends.ops.harness import HAS_GPU, Harness, cpu_device
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.devices import open_device

# Of a row's relative error. fp32 allows for the cpu backend's KV cache, which is fp16.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
INSTRUCTION_SETS = ["avx512", "avx2", "neon", "portable"]
# Triton's interpreter is too slow for more than one dtype.
TRITON_DTYPES = [torch.float16, torch.float32, torch.bfloat16] if HAS_GPU else [torch.float16]
TRITON_PARAMS = [pytest.param(dtype, marks=pytest.mark.gpu, id=f"triton-{dtype}") for dtype in TRITON_DTYPES]


def cpu_harness(instruction_set):
    if instruction_set not in instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    return Harness(CpuBackend(cpu_device(num_threads=3), instruction_set, has_precise_inputs=True), "cpu")


def triton_harness(dtype):
    triton = pytest.importorskip("tokenbus_worker.backends.triton")
    device = open_device(WorkerSettings(device="cuda:0")) if HAS_GPU else cpu_device()
    return Harness(triton.TritonBackend(device, dtype), device.place)


@pytest.fixture(scope="module", params=INSTRUCTION_SETS + TRITON_PARAMS)
def tested(request):
    if request.param in INSTRUCTION_SETS:
        return cpu_harness(request.param)
    return triton_harness(request.param)


@pytest.fixture
def reference():
    torch.manual_seed(0)
    return Harness(ReferenceBackend(cpu_device(), torch.float32), "cpu")


@pytest.fixture
def assert_matches_reference(tested, reference):
    """Runs `operation(harness)` on both backends, and compares its result, or each of a tuple of them, row by row."""

    def results_of(operation, harness):
        results = operation(harness)
        return results if isinstance(results, tuple) else (results,)

    def compare(operation, extra_tolerance=0):
        for actual, expected in zip(results_of(operation, tested), results_of(operation, reference), strict=True):
            assert actual.shape == expected.shape
            assert actual.dtype in (expected.dtype, tested.backend.dtype)
            errors = (actual.float().cpu() - expected).norm(dim=1)
            relative_errors = errors / expected.float().norm(dim=1).clamp(min=1e-9)
            assert relative_errors.max() < TOLERANCE[tested.backend.dtype] + extra_tolerance

    return compare
