"""How the workers of one host, in containers too, each come to a GPU of their own."""

import fcntl
import os
from pathlib import Path

from tokenbus_common.errors import FatalError


def claim(folder: Path, gpus: list[str]) -> int:
    """Lock the first free one of these UUIDs until this process ends, however it ends, and return its index."""
    for index, gpu in enumerate(gpus):
        file = folder / f"tokenbus-gpu-{gpu}.lock"
        try:
            # Linux refuses O_CREAT on another user's file in /tmp, and a lock needs no write access.
            descriptor = os.open(file, os.O_RDONLY | (0 if file.exists() else os.O_CREAT), 0o444)
        except OSError as error:
            raise FatalError(f"cannot claim a GPU in --gpu-lock-dir {folder}: {error.strerror}") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return index
        except BlockingIOError:
            os.close(descriptor)
    raise FatalError(
        f"there are more worker processes than GPUs: each needs its own, and all {len(gpus)} visible ones are taken. "
        "Lower --workers or --tensor-parallel, or widen CUDA_VISIBLE_DEVICES"
    )
