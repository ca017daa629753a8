"""Which backend a worker loads on, and what it reports."""

import sys

import pytest
from structlog.testing import capture_logs

from tests.worker.workers import NUM_BLOCKS, start_new_worker
from tokenbus_common.errors import FatalError


def test_the_default_is_the_cpu_backend_with_the_checkpoints_dtype(tiny_model):
    started = start_new_worker(tiny_model)
    assert started.registration.numerics_id.startswith("cpu/")
    assert "bfloat16" in started.registration.numerics_id
    assert started.capacity.num_blocks == NUM_BLOCKS


def test_flags_choose_another_backend_and_dtype(tiny_model):
    started = start_new_worker(tiny_model, disable_custom_kernels=True, dtype="float16")
    backend, *_, dtype, _ = started.registration.numerics_id.split()
    assert backend == "reference"
    assert dtype == "float16"


def test_without_its_kernels_a_worker_runs_on_reference_and_says_why(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenbus_worker.backends.cpu._portable", None)
    with capture_logs() as log_lines:
        started = start_new_worker(tiny_model)
    assert started.registration.numerics_id.startswith("reference")
    assert "compiler" in log_lines[0]["cause"]
    with pytest.raises(FatalError, match="not built"):
        start_new_worker(tiny_model, backend="cpu")
