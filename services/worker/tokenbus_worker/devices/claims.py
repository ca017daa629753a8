"""Lock files that give every worker process on a host, in containers too, a GPU of its own."""

import fcntl
import os
from pathlib import Path

from tokenbus_common.errors import FatalError


def claim(folder: Path, gpus: list[str]) -> int:
    """Lock the first free GPU and return its index in `gpus`, a list of UUIDs. `folder` holds the lock files.

    The lock lasts until this process ends, however it ends.
    """
    for index, uuid in enumerate(gpus):
        lock_file = folder / f"tokenbus-gpu-{uuid}.lock"
        try:
            # Linux refuses O_CREAT on another user's file in /tmp, and a lock needs no write access.
            flags = os.O_RDONLY if lock_file.exists() else os.O_RDONLY | os.O_CREAT
            descriptor = os.open(lock_file, flags, mode=0o444)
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
