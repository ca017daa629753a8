"""The pytest plugin of `make sanitize`, which runs tests on kernels that were built with AddressSanitizer and UBSan."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from tokenbus_worker.backends import cpu
from tokenbus_worker.backends.cpu.memory import ActivationPool, WeightArena
from tokenbus_worker.devices.cpu import CpuDevice


def pytest_addoption(parser):
    parser.addoption("--sanitized-build", type=Path, help="the folder into which the sanitized build was installed")


def pytest_load_initial_conftests(early_config):
    """Loads the sanitized modules that run on this CPU, before a conftest can import the ordinary ones."""
    folder = early_config.known_args_namespace.sanitized_build / "tokenbus_worker/backends/cpu"
    load_sanitized(folder, "portable")  # It tells which of the others run.
    for instruction_set in cpu.instruction_sets():
        if instruction_set != "portable":
            load_sanitized(folder, instruction_set)


def load_sanitized(folder, instruction_set):
    """By path, because an editable install's finder comes before sys.path."""
    path = next(folder.glob(f"_{instruction_set}.*.so"), None)
    if path is None:
        raise pytest.UsageError(f"{folder} has no kernels: pip goes on without them when they fail to compile")
    spec = importlib.util.spec_from_file_location(f"{cpu.__name__}._{instruction_set}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module


@pytest.fixture(autouse=True)
def allocate_each_tensor_by_itself(monkeypatch):
    """AddressSanitizer sees only the bounds of heap allocations, not those within a pool, an arena or an mmap."""
    live_activations = []  # a captured graph keeps their addresses

    def allocate_activations(_, num_rows, width):
        live_activations.append(torch.empty(num_rows, width))
        return live_activations[-1]

    def allocate_zeros(_, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    monkeypatch.setattr(ActivationPool, "allocate", allocate_activations)
    monkeypatch.setattr(ActivationPool, "graph_output", allocate_activations)
    monkeypatch.setattr(WeightArena, "allocate", allocate_zeros)
    monkeypatch.setattr(CpuDevice, "zeros", allocate_zeros)
