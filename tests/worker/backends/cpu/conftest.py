"""The cpu backend, on each instruction set that this CPU runs."""

import pytest
import torch

from tests.worker.backends.ops.harness import Harness, cpu_device
from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets


@pytest.fixture(params=instruction_sets())
def tested(request):
    torch.manual_seed(0)
    return Harness(CpuBackend(cpu_device(), request.param), "cpu")
