"""Which subfolder of a model's disk cache a worker group uses. It holds one file for each rank.

The ranks hold a shared lock on the subfolder's `owner.json`, so the kernel frees it however they end.
"""

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokenbus_common.disk_cache import PRIVATE_FOLDER_MODE
from tokenbus_worker.kv_transfer.disk_file import FILE_MODE

OWNER_FILE = "owner.json"
CLAIM_LOCK_FILE = "claim.lock"  # of the model's folder. NFS locks only regular files for all hosts.


class Owner(BaseModel):
    group: str = ""
    generation: str = ""
    contents: str = ""  # a digest of the KV format and the size


def claim_folder(model_folder: Path, owner: Owner, locks: ExitStack) -> Path | None:
    """The subfolder, which is this group's until `locks` closes. Free ones with other contents are removed.

    None while the only ones are held by another generation of the model. Its successor waits for those, which keeps
    both the blocks and the bound on the size.
    """
    with _locked(model_folder / CLAIM_LOCK_FILE, fcntl.LOCK_EX):
        held: dict[Path, Owner] = {}
        free = []
        for folder in sorted(model_folder.glob("group-*")):
            last_owner = _read_owner(folder)
            if _is_held(folder):
                held[folder] = last_owner
            elif last_owner.contents == owner.contents:
                free.append(folder)
            else:
                shutil.rmtree(folder)

        own = next((folder for folder, holder in held.items() if _is_same_group(holder, owner)), None)
        if own is None:
            if not free and any(holder.generation != owner.generation for holder in held.values()):
                return None
            own = free[0] if free else _make_folder(model_folder)
            (own / OWNER_FILE).touch(FILE_MODE)
            (own / OWNER_FILE).write_text(owner.model_dump_json())
        locks.enter_context(_locked(own / OWNER_FILE, fcntl.LOCK_SH))
        return own


def remove_free_folders(model_folder: Path) -> None:
    with _locked(model_folder / CLAIM_LOCK_FILE, fcntl.LOCK_EX):
        for folder in model_folder.glob("group-*"):
            if not _is_held(folder):
                shutil.rmtree(folder)


def _is_same_group(holder: Owner, owner: Owner) -> bool:
    return (holder.group, holder.generation) == (owner.group, owner.generation)


def _read_owner(folder: Path) -> Owner:
    try:
        return Owner.model_validate_json((folder / OWNER_FILE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return Owner()


def _is_held(folder: Path) -> bool:
    try:
        with _locked(folder / OWNER_FILE, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


def _make_folder(model_folder: Path) -> Path:
    candidates = (model_folder / f"group-{number}" for number in itertools.count())
    folder = next(candidate for candidate in candidates if not candidate.exists())
    folder.mkdir(PRIVATE_FOLDER_MODE)
    return folder


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, FILE_MODE)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
