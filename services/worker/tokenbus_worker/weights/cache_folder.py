"""The weight cache's files: a private, bounded folder with a subfolder of checksummed entries for each model."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tokenbus_common.logs import log
from tokenbus_common.machine import is_private_folder
from tokenbus_worker.weights.cache_entry import PREAMBLE, EntryReader, write_entry

T = TypeVar("T")

MAX_THREADS = 8
MAX_MODELS = 32  # Every write measures all of their files.
MIN_FREE_DISK_BYTES = 1 << 30  # left for logs and downloads


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tokenbus"


class CacheFolder:
    """The entries of one model. The constructor raises OSError if the folder is unusable, and no method does."""

    def __init__(self, cache_dir: Path, model_key: str, max_bytes: int, num_threads: int = 1) -> None:
        # Eviction deletes only within this folder, so `cache_dir` may be shared with other users and other files.
        self._root = Path(os.path.expanduser(cache_dir)) / f"weights-{os.geteuid()}"
        if self._root.parts[0] == "~":  # Otherwise a folder named "~" would be made in the working directory.
            raise OSError("this user has no home folder")
        self._folder = self._root / model_key
        self._max_bytes = max_bytes
        self._num_threads = min(num_threads, MAX_THREADS)
        self._is_writable = True
        _make_private_folder(self._root)
        with suppress(OSError):  # A read-only cache is still read.
            os.utime(self._folder)  # Eviction goes by this time.

    def read(self, name: str, parse: Callable[[EntryReader], T]) -> T | None:
        """What `parse` makes of the entry, or None if that is missing or damaged."""
        path = self._folder / name
        try:
            with path.open("rb") as file, ThreadPoolExecutor(self._num_threads) as pool:
                return parse(EntryReader(file.fileno(), pool))
        except FileNotFoundError:
            return None
        except OSError as error:
            log.info("an entry of the weight cache is made again", file=str(path), cause=str(error))
            with suppress(OSError):
                path.unlink()
            return None

    def write(self, name: str, contents: Sequence[memoryview]) -> None:
        """After a failure nothing more is written, so that there is one warning."""
        if not self._is_writable:
            return
        size = sum(part.nbytes for part in contents)
        try:
            self._make_room(PREAMBLE.size + size)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            # If the entry exists, another worker was faster, and writes the same bytes.
            with suppress(FileExistsError), ThreadPoolExecutor(self._num_threads) as pool:
                write_entry(self._folder / name, contents, pool)
        except OSError as error:
            self._is_writable = False
            log.warning("the weight cache takes no more, so the next start is slower", cause=str(error))

    def _make_room(self, num_bytes: int) -> None:
        """Evicts other models, the least recently loaded first. Evicting this model's entries would gain nothing."""
        usage = _measure_folders(self._root)
        own_bytes = usage.pop(self._folder, 0) + num_bytes
        if own_bytes > self._max_bytes:
            raise OSError("the model is larger than --weight-cache-size")
        disk_bytes = shutil.disk_usage(self._root).free + sum(usage.values()) - MIN_FREE_DISK_BYTES
        if num_bytes > disk_bytes:
            raise OSError(f"the disk of {self._root} is nearly full")
        max_other_bytes = min(self._max_bytes - own_bytes, disk_bytes - num_bytes)
        while sum(usage.values()) > max_other_bytes or len(usage) >= MAX_MODELS:
            oldest = next(iter(usage))
            shutil.rmtree(oldest, ignore_errors=True)
            del usage[oldest]


def _make_private_folder(folder: Path) -> None:
    """Entries hold a model's weights, and the kernels trust their sizes, so no other user may read or write them."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private_folder(folder):
        raise OSError(f"{folder} must be a folder of this user, with mode 700")


def _measure_folders(root: Path) -> dict[Path, int]:
    """The bytes in every model's folder, from the least recently loaded model on."""
    folders = []
    for folder in root.iterdir():
        with suppress(FileNotFoundError, NotADirectoryError):  # Another worker may be evicting it.
            num_bytes = sum(file.stat().st_size for file in folder.iterdir())
            folders.append((folder.stat().st_mtime_ns, folder, num_bytes))
    return {folder: num_bytes for _, folder, num_bytes in sorted(folders)}
