"""The version of the code that computes a result. It is a digest, so nobody can forget to raise it."""

import hashlib
from pathlib import Path

import torch

from tokenbus_worker.backends.cpu.extension import kernel_files

DIGEST_BYTES = 8


def compute_kernel_version() -> str:
    """Of the worker's source, its compiled kernels and torch's release."""
    python_files = sorted(Path(__file__).parents[1].rglob("*.py"))
    hasher = hashlib.blake2b(torch.__version__.encode(), digest_size=DIGEST_BYTES)
    for path in [*python_files, *kernel_files()]:
        hasher.update(path.read_bytes())
    return f"kernels-{hasher.hexdigest()}"


# It is taken at import, since an upgrade may replace the files under a running worker.
KERNEL_VERSION = compute_kernel_version()
