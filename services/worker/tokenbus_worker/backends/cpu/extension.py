"""Finding the extension modules that hold the kernels, of which there is one for each instruction set."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

# The builds that also run on a CPU whose best build is the key.
SLOWER_BUILDS = {
    "avx512": ["avx2", "portable"],
    "avx2": ["portable"],
    "neon": ["portable"],
    "portable": [],
}


def instruction_sets() -> list[str]:
    """The builds that run on this CPU, the fastest first."""
    best = load_kernels("portable").best_instruction_set()
    return [best, *SLOWER_BUILDS[best]]


def kernel_files() -> list[Path]:
    """The files of the modules that were built. An editable install keeps them apart from the Python files."""
    specs = [find_spec(f"{__package__}._{instruction_set}") for instruction_set in SLOWER_BUILDS]
    return [Path(spec.origin) for spec in specs if spec and spec.origin]


def load_kernels(instruction_set: str) -> ModuleType:
    """The module that kernels/module.cpp defines. Raises ImportError if it was not built."""
    try:
        return importlib.import_module(f"{__package__}._{instruction_set}")
    except ModuleNotFoundError:
        raise ImportError(
            "its kernels were not built; install a C++20 compiler and Python's headers, then install tokenbus again"
        ) from None
