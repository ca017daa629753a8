"""Lock files by which the worker processes of a host, in containers too, divide its GPUs.

A claim is a locked file whose name has the GPU, the percentage of its memory and the claim's owner. The lock lasts
until its process ends, however it ends.
"""

import fcntl
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenbus_common.digest import bytes_digest
from tokenbus_common.errors import FatalError, NoRoomError

PREFIX = "tokenbus-gpu-"
WHOLE_GPU = 100  # percent


@dataclass(frozen=True)
class _Claim:
    percent: int
    owner: str


def claim(folder: Path, gpus: list[str], fraction: float = 1.0, group: str = "") -> int:
    """Claim this fraction of the least claimed GPU, and return its index in `gpus`, a list of UUIDs.

    `folder` holds the lock files. Two ranks of one `group` never share a GPU, since NCCL refuses that.
    """
    wanted = _Claim(percent=max(1, round(WHOLE_GPU * fraction)), owner=bytes_digest(group.encode()))
    try:
        claims_lock = _open_lock(folder / f"{PREFIX}claims.lock")
        try:
            fcntl.flock(claims_lock, fcntl.LOCK_EX)
            return _claim_least_used(folder, gpus, wanted)
        finally:
            os.close(claims_lock)
    except OSError as error:
        raise FatalError(f"cannot claim a GPU in --gpu-lock-dir {folder}: {error.strerror}") from None


def _claim_least_used(folder: Path, gpus: list[str], wanted: _Claim) -> int:
    claims = [_live_claims(folder, uuid) for uuid in gpus]
    percents = [sum(each.percent for each in gpu_claims) for gpu_claims in claims]
    for index in sorted(range(len(gpus)), key=percents.__getitem__):
        has_same_group = any(each.owner == wanted.owner for each in claims[index])
        if has_same_group or percents[index] + wanted.percent > WHOLE_GPU:
            continue
        # A worker of the first release locks this file for itself alone.
        if _try_lock(folder / f"{PREFIX}{gpus[index]}.lock", fcntl.LOCK_SH) is not None:
            name = f"{PREFIX}{gpus[index]}.{wanted.percent}.{wanted.owner}.{secrets.token_hex(4)}.claim"
            _try_lock(folder / name, fcntl.LOCK_EX)
            return index
    raise NoRoomError(
        f"there are more worker processes than GPUs: none of the {len(gpus)} visible ones has {wanted.percent}% "
        "unclaimed. Lower --workers, --tensor-parallel or each --cuda-memory-fraction, or widen CUDA_VISIBLE_DEVICES"
    )


def _live_claims(folder: Path, uuid: str) -> list[_Claim]:
    """Removes the files of ended processes, where this user may."""
    claims = []
    for file in folder.glob(f"{PREFIX}{uuid}.[0-9]*.*.*.claim"):
        descriptor = _try_lock(file, fcntl.LOCK_EX)
        if descriptor is None:
            *_, percent, owner, _, _ = file.name.split(".")
            claims.append(_Claim(int(percent), owner))
        else:
            os.close(descriptor)
            with suppress(PermissionError):
                file.unlink()
    return claims


def _try_lock(file: Path, mode: int) -> int | None:
    """The descriptor that holds the lock, or None if another has it."""
    descriptor = _open_lock(file)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _open_lock(file: Path) -> int:
    """Linux refuses O_CREAT on another user's file in /tmp, and a lock needs no write access."""
    return os.open(file, os.O_RDONLY if file.exists() else os.O_RDONLY | os.O_CREAT, mode=0o444)
