"""Opening a rank's disk cache, at once or when an older generation has left it."""

import errno
from contextlib import ExitStack
from pathlib import Path

from tokenbus_common.digest import json_digest
from tokenbus_common.disk_cache import model_folder
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.kv_transfer import CacheKind
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.disk_claim import Owner, claim_folder
from tokenbus_worker.kv_transfer.disk_file import DiskFile, DiskLayout
from tokenbus_worker.kv_transfer.disk_writer import DiskWriter
from tokenbus_worker.kv_transfer.mirror import CachedBlock
from tokenbus_worker.startup.load import LoadedModel

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class DiskCache:
    """Call `claim` until it succeeds, and then `open` while no step is unfinished."""

    def __init__(self, folder: Path, max_bytes: int, store: BlockStore, loaded: LoadedModel) -> None:
        welcome = loaded.welcome
        rank = loaded.registration
        block_bytes = {kind: size for kind, size in store.block_bytes.items() if size or kind == "full"}
        self._layout = DiskLayout.plan(f"{store.kv_format} {loaded.exact_version}", block_bytes, max_bytes)
        if not all(self._layout.num_blocks.values()):
            raise FatalError(
                f"--disk-cache-size leaves this worker {max_bytes} bytes, "
                f"which is too little for blocks of {max(block_bytes.values())} bytes"
            )
        self._writer: DiskWriter | None = None
        self._folder = folder
        self._store = store
        self._model_name = welcome.model.name
        contents = json_digest([rank.kv_format, loaded.exact_version, max_bytes])
        self._owner = Owner(group=rank.group, generation=welcome.generation, contents=contents)
        self._file_name = f"rank-{rank.rank}.kv"
        self._locks = ExitStack()
        self._file: DiskFile | None = None
        self._last_obstacle = ""

    @property
    def is_claimed(self) -> bool:
        return self._file is not None

    @property
    def num_blocks(self) -> dict[CacheKind, int]:
        return self._layout.num_blocks if self._writer else {}

    def claim(self) -> bool:
        """False if the disk is full or an older generation still has it. Raises OSError for any other obstacle."""
        try:
            with ExitStack() as locks:
                folder = claim_folder(model_folder(self._folder, self._model_name), self._owner, locks)
                if folder is None:
                    return self._go_on_without("the workers of the model's earlier settings still use it")
                self._file = DiskFile(folder / self._file_name, self._layout)
                self._locks = locks.pop_all()
        except OSError as error:
            if error.errno not in DISK_FULL_ERRORS:
                raise
            return self._go_on_without(str(error.strerror))
        return True

    def open(self) -> None:
        """Add what the claimed file holds to the mirror, unless the file has missed a reset."""
        if self._file is None or self._writer:
            return
        mirror = self._store.mirror
        mirror.advance_epoch(self._file.epoch)
        index = self._file.read_index() if self._file.epoch == mirror.epoch else []
        for kind, block, block_hash in index:
            mirror.add(CachedBlock(kind, "disk", block, block_hash, is_written=True))
        self._store.disk = self._file
        self._writer = DiskWriter(self._store, self._file)
        self.write([])  # which empties a file that has missed a reset
        log.info("disk cache", folder=str(self._folder), blocks=self._layout.num_blocks["full"], written=len(index))

    def write(self, entries: list[CachedBlock]) -> None:
        """Fill the disk's blocks among a finished step's new entries, in the background."""
        if self._writer:
            self._writer.add([entry for entry in entries if entry.tier == "disk"], self._store.mirror.epoch)

    def close(self, timeout: float) -> None:
        """Finish the writes, and leave the file to the next worker."""
        if self._writer and not self._writer.flush(timeout):
            log.warning("--drain-timeout has passed before all blocks were on disk")
            return  # The thread may still write, so the lock stays until the process ends.
        self._locks.close()

    def _go_on_without(self, obstacle: str) -> bool:
        if obstacle != self._last_obstacle:
            self._last_obstacle = obstacle
            log.warning("running without the disk cache for now", cause=obstacle)
        return False
