"""The NEON build under qemu-user, against the portable one, which tests/worker/backends/ops holds against `reference`.

`make cross-check` runs this; `make test` does not, since it needs more tools and a minute of compiling.
"""

import subprocess
from pathlib import Path

import numpy as np

PROGRAM = Path(__file__).with_name("every_kernel.cpp")
KERNELS = Path(__file__).parents[3] / "services/worker/kernels"
COMPILER_FLAGS = ["-std=c++20", "-O2", "-ffp-contract=off", "-pthread", f"-I{KERNELS}"]
# Of the relative error. A key that lies halfway between two 8-bit codes may round to either.
DEFAULT_TOLERANCE = 1e-4
TOLERANCES = {"sample": 0, "attention-int8": 1e-3, "attention-fp8": 1e-3}


def compile_and_run(folder, instruction_set, compiler, emulator=()):
    """The name and the output of each kernel call that the program makes."""
    executable = folder / instruction_set
    isa_flag = f'-DINSTRUCTION_SET="isa/{instruction_set}.h"'
    subprocess.run([*compiler, *COMPILER_FLAGS, isa_flag, PROGRAM, "-o", executable], check=True)
    printed = subprocess.check_output([*emulator, executable], text=True)
    return [(kernel, np.array(values, float)) for kernel, *values in map(str.split, printed.splitlines())]


def test_every_neon_kernel_gives_what_the_portable_one_gives(tmp_path):
    neon = compile_and_run(tmp_path, "neon", compiler=["aarch64-linux-gnu-g++", "-static"], emulator=["qemu-aarch64"])
    portable = compile_and_run(tmp_path, "portable", compiler=["g++"])
    for (kernel, actual), (_, expected) in zip(neon, portable, strict=True):
        tolerance = TOLERANCES.get(kernel, DEFAULT_TOLERANCE)
        assert expected.any(), kernel
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), kernel
