"""The version of the code that computes a result. It is a digest, so nobody can forget to raise it."""

from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

import tokenbus_worker

CODE_SUFFIXES = (".py", ".so")


@cache
def kernel_version() -> str:
    """Of the worker's source, its compiled kernels and torch's release."""
    files: dict[Path, Path] = {}
    for folder in tokenbus_worker.__path__:  # An editable install keeps the compiled kernels in a second folder.
        files |= {file.relative_to(folder): file for file in Path(folder).rglob("*") if file.suffix in CODE_SUFFIXES}
    hasher = blake2b(version("torch").encode(), digest_size=4)
    for name in sorted(files):
        hasher.update(files[name].read_bytes())
    return f"kernels-{hasher.hexdigest()}"
