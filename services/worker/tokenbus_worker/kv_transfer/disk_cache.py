"""Opening a rank's disk cache, at once or when an older generation has left it."""

import errno
import threading
from contextlib import ExitStack
from pathlib import Path

from tokenbus_common.digest import json_digest
from tokenbus_common.disk_cache import model_folder
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.disk_claim import Owner, claim_folder, remove_free_folders
from tokenbus_worker.kv_transfer.disk_file import DiskFile, DiskLayout, Index
from tokenbus_worker.kv_transfer.disk_writer import DiskWriter
from tokenbus_worker.kv_transfer.mirror import CachedBlock
from tokenbus_worker.startup.load import LoadedModel

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
CLAIM_INTERVAL_SECONDS = 1.0


class DiskCache:
    """Raises FatalError for an unusable folder. If that is only full or taken, a thread goes on trying to claim it."""

    def __init__(self, folder: Path, max_bytes: int, store: BlockStore, loaded: LoadedModel) -> None:
        rank = loaded.registration
        block_bytes = {kind: size for kind, size in store.block_bytes.items() if size or kind == "full"}
        self.layout = DiskLayout.plan(f"{store.kv_format} {loaded.exact_version}", block_bytes, max_bytes)
        if not all(self.layout.num_blocks.values()):
            raise FatalError(
                f"--disk-cache-size leaves this worker {max_bytes} bytes, "
                f"which is too little for blocks of {max(block_bytes.values())} bytes"
            )
        self._folder = folder
        self._store = store
        self._model_name = loaded.welcome.model.name
        contents = json_digest([rank.kv_format, loaded.exact_version, max_bytes])
        self._owner = Owner(group=rank.group, generation=loaded.welcome.generation, contents=contents)
        self._file_name = f"rank-{rank.rank}.kv"
        self._locks = ExitStack()
        self._claimed: tuple[DiskFile, Index] | None = None  # until it is opened
        self._writer: DiskWriter | None = None
        self._is_closed = threading.Event()
        try:
            obstacle = self._claim()
        except OSError as error:
            raise FatalError(f"--disk-cache: cannot use {folder}: {error.strerror}") from None
        if self._claimed:
            store.mirror.advance_epoch(self._claimed[0].epoch)
            self.open_if_claimed()
        else:
            log.warning("running without the disk cache for now", cause=obstacle)
            threading.Thread(target=self._claim_later, name="disk-claim", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def open_if_claimed(self) -> bool:
        """Returns whether the file was opened just now. The mirror takes its blocks if it has the same epoch."""
        if self._claimed is None:
            return False
        file, index = self._claimed
        self._claimed = None
        mirror = self._store.mirror
        for kind, block, block_hash in index if file.epoch == mirror.epoch else []:
            mirror.add(CachedBlock(kind, "disk", block, block_hash, is_written=True))
        self._store.disk = file
        self._writer = DiskWriter(self._store, file, on_reset=self._remove_free_folders)
        self.write([])  # which empties a file that has missed a reset
        log.info("disk cache", folder=str(self._folder), blocks=self.layout.num_blocks["full"], written=len(index))
        return True

    def write(self, entries: list[CachedBlock]) -> None:
        """Fill the disk's blocks among a finished step's new entries, in the background."""
        if self._writer:
            self._writer.add([entry for entry in entries if entry.tier == "disk"], self._store.mirror.epoch)

    def close(self, timeout: float) -> None:
        """Finish the writes, and leave the file to the next worker."""
        self._is_closed.set()
        if self._writer and not self._writer.flush(timeout):
            log.warning("--drain-timeout has passed before all blocks were on disk")
            return  # The thread may still write, so the lock stays until the process ends.
        self._locks.close()

    def _claim(self) -> str | None:
        """Returns the obstacle if it may pass, and raises OSError for any other."""
        try:
            with ExitStack() as locks:
                folder = claim_folder(model_folder(self._folder, self._model_name), self._owner, locks)
                if folder is None:
                    return "the workers of the model's earlier settings still use it"
                file = DiskFile(folder / self._file_name, self.layout)
                index = file.read_index()
                self._locks = locks.pop_all()
        except OSError as error:
            if error.errno not in DISK_FULL_ERRORS:
                raise
            return error.strerror
        self._claimed = (file, index)
        return None

    def _claim_later(self) -> None:
        try:
            while not self._is_closed.wait(CLAIM_INTERVAL_SECONDS) and self._claim():
                pass
        except OSError as error:
            log.warning("the disk cache cannot be used", cause=str(error))

    def _remove_free_folders(self) -> None:
        remove_free_folders(model_folder(self._folder, self._model_name))
