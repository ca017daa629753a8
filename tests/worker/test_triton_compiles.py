import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "dtype", "head_size"), [(90, "bfloat16", 128), (80, "float16", 80)])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability, dtype, head_size):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), dtype, str(head_size)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = ["norm", "activate", "rotate_and_store", "attention", "merge", "sample"]
    assert set(done.stdout.split()) == {f"{name}_kernel" for name in names}
