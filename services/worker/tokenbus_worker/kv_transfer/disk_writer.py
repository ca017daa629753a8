"""The thread that fills the disk cache's blocks once the scheduler has given them hashes."""

import threading
from collections import deque
from collections.abc import Callable

from tokenbus_common.logs import log
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.disk_file import DiskFile
from tokenbus_worker.kv_transfer.mirror import CachedBlock
from tokenbus_worker.kv_transfer.piece import blocks_per_piece


class DiskWriter:
    """A block that leaves memory before its turn, or that the disk refuses, is not written. It is a miss later."""

    def __init__(self, store: BlockStore, disk: DiskFile, on_reset: Callable[[], None]) -> None:
        self._on_reset = on_reset
        self._store = store
        self._disk = disk
        self._queue: deque[CachedBlock] = deque(maxlen=sum(disk.layout.num_blocks.values()))
        self._epoch = disk.epoch
        self._is_busy = False
        self._last_failure = ""
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="disk-writer", daemon=True).start()

    def add(self, entries: list[CachedBlock], epoch: int) -> None:
        """A later epoch first empties the file."""
        if entries or epoch > self._epoch:
            with self._changed:
                self._epoch = max(self._epoch, epoch)
                self._queue += entries
                self._changed.notify_all()

    def flush(self, timeout: float) -> bool:
        """Returns whether all writes were made in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._is_busy and not self._has_work(), timeout)

    def _has_work(self) -> bool:
        return bool(self._queue) or self._epoch > self._disk.epoch

    def _run(self) -> None:
        while True:
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(self._has_work)
                self._is_busy = True
                epoch = self._epoch
                entries = self._take_piece()
            try:
                if epoch > self._disk.epoch:
                    self._disk.clear(epoch)
                    self._on_reset()
                self._write(entries)
            except Exception as error:  # Whatever the disk or the device does, it costs only hits.
                if str(error) != self._last_failure:
                    self._last_failure = str(error)
                    log.warning("blocks cannot be written to the disk cache", cause=str(error))

    def _take_piece(self) -> list[CachedBlock]:
        """The next entries that are of one kind."""
        if not self._queue:
            return []
        kind = self._queue[0].kind
        max_entries = blocks_per_piece(self._store.block_bytes[kind])
        entries: list[CachedBlock] = []
        while self._queue and self._queue[0].kind == kind and len(entries) < max_entries:
            entries.append(self._queue.popleft())
        return [entry for entry in entries if entry.is_current]

    def _write(self, entries: list[CachedBlock]) -> None:
        if not entries:
            return
        kind = entries[0].kind
        piece = self._store.read(kind, [entry.block_hash for entry in entries], from_disk=False)
        for entry, contents, checksum in zip(entries, piece.contents, piece.checksums, strict=True):
            if checksum is not None:
                self._disk.write(kind, entry.block, entry.block_hash, contents, checksum)
