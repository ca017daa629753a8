"""The Triton kernels compile for sm_80 and sm_90, which takes no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

backend = pytest.importorskip("tokenbus_worker.backends.triton")
ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_every_kernel_compiles_and_fits_in_shared_memory():
    command = [sys.executable, "-m", "tests.worker.backends.compile_kernels"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [name for name in vars(backend) | vars(backend.attention_launch) if name.endswith("_kernel")]
    expected = {f"{capability}:{name}" for capability in (80, 90) for name in kernels}
    assert set(result.stdout.split()) == expected
