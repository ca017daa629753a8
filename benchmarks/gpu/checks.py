"""The parts that run the tests marked `gpu`, on all cores: `served` those of whole servers, and `kernels` the rest."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.results import PartContext

TESTS = Path("tests")
SERVED_TESTS = TESTS / "system"
MARKER = "mark.gpu"
MAX_WORKER_RESTARTS = 100


def find_gpu_tests(part: str) -> list[Path]:
    """The files that use the marker; a helper that does stands for the test files beside and below it.

    Collecting all of tests/ would take every core for seconds, and needs packages that are not carried.
    """
    files = set()
    for file in TESTS.rglob("*.py"):
        if MARKER in file.read_text():
            files |= {file} if file.name.startswith("test_") else set(file.parent.rglob("test_*.py"))
    return sorted(file for file in files if file.is_relative_to(SERVED_TESTS) == (part == "served"))


def main() -> None:
    context = PartContext.from_command_line()
    if not context.rehearsal_backend:
        import torch

        if not torch.cuda.is_available():  # The tests would pass under the interpreter.
            sys.exit("torch finds no GPU")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own plug-ins may not fit the carried pytest.
    os.environ["OMP_NUM_THREADS"] = "1"
    xdist_arguments = [f"--numprocesses={context.num_jobs}", "--dist=worksteal"] if context.num_jobs > 1 else []
    arguments = [
        *("-q", "-m", "gpu", "--continue-on-collection-errors"),
        *("-p", "no:cacheprovider", "-p", "xdist.plugin", "-p", "benchmarks.gpu.pytest_plugin"),
        *xdist_arguments,
        f"--max-worker-restart={MAX_WORKER_RESTARTS}",
        f"--part-context={context.model_dump_json()}",
        *map(str, find_gpu_tests(context.part)),
    ]
    exit_status = pytest.main(arguments)
    sys.exit(0 if exit_status == pytest.ExitCode.NO_TESTS_COLLECTED else exit_status)


if __name__ == "__main__":
    main()
