"""The NEON build under qemu-user, against the portable one, which test_kernels.py holds against `reference`.

`make cross-check` runs this; `make test` does not, since it needs more tools and a minute of compiling.
"""

import subprocess
from pathlib import Path

import numpy as np

PROGRAM = Path(__file__).with_name("every_kernel.cpp")
KERNELS = Path(__file__).parents[3] / "services/worker/kernels"


def results(folder, name, compiler, *emulator):
    flags = f'-std=c++20 -O2 -ffp-contract=off -pthread -DINSTRUCTION_SET="isa/{name}.h"'
    subprocess.run([*compiler.split(), *flags.split(), "-I", KERNELS, PROGRAM, "-o", folder / name], check=True)
    lines = subprocess.run([*emulator, folder / name], check=True, capture_output=True, text=True).stdout.splitlines()
    return [(kernel, np.array(values, float)) for kernel, *values in map(str.split, lines)]


def test_every_neon_kernel_gives_what_the_portable_one_gives(tmp_path):
    neon = results(tmp_path, "neon", "aarch64-linux-gnu-g++ -static", "qemu-aarch64")
    for (kernel, got), (_, wanted) in zip(neon, results(tmp_path, "portable", "g++"), strict=True):
        slack = {"sample": 0, "attend-int8": 1e-3, "attend-fp8": 1e-3}.get(kernel, 1e-4)  # a code may round otherwise
        assert np.linalg.norm(got - wanted) <= slack * np.linalg.norm(wanted), kernel
        assert wanted.any()
