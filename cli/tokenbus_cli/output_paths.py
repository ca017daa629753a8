"""Checking where a command is to write its results, before it spends time on them."""

import os
from pathlib import Path


def is_writable(path: Path) -> bool:
    """Whether a file can be created or overwritten there."""
    if os.path.isdir(path):
        return False
    if os.path.exists(path):
        return os.access(path, os.W_OK)
    return os.access(f"{path.parent}/", os.W_OK)  # the slash fails unless the parent is a folder
