"""An output stream for logs that never blocks and never raises: it drops lines instead, and counts them."""

import io
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_BUFFERED_BYTES = 4 << 20
BATCH_SECONDS = 0.02  # the pause after a write, so that a busy process does not hand the GIL over for every line
DRAIN_TIMEOUT = 2.0


class LogStream(io.RawIOBase):
    """Writes to `descriptor` from a thread of its own. Any thread and any signal handler may call `write`.

    After a loss, the first write that succeeds is followed by the line `describe_loss(num_dropped_lines)`.
    """

    def __init__(self, descriptor: int, describe_loss: Callable[[int], bytes] | None = None) -> None:
        self.name = descriptor  # as in a file that is opened by its descriptor
        self._descriptor = descriptor
        self._describe_loss = describe_loss
        # A signal handler may interrupt `write` and call it again, so the queue and the lock are both reentrant.
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._counts_lock = threading.RLock()
        self._num_buffered_bytes = 0
        self._num_dropped_lines = 0
        self._at_line_start = True
        self._last_write_failed = False
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, buffer: "ReadableBuffer", /) -> int:
        data = bytes(buffer)
        with self._counts_lock:
            if self._num_buffered_bytes + len(data) > MAX_BUFFERED_BYTES:
                self._num_dropped_lines += data.count(b"\n")
            elif data:
                self._num_buffered_bytes += len(data)
                self._queue.put(data)
        return len(data)

    def drain(self) -> None:
        """Wait until the buffer is empty, but no longer than DRAIN_TIMEOUT."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        while self._num_buffered_bytes and time.monotonic() < deadline:
            time.sleep(BATCH_SECONDS / 4)

    def close(self) -> None:
        """Does nothing: several text files share the stream, and each closes it when it is collected."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _run(self) -> None:
        while True:
            chunks = [self._queue.get()]
            chunks += [self._queue.get() for _ in range(self._queue.qsize())]
            batch = b"".join(chunks)
            unwritten = self._write_through(batch)
            if not unwritten:
                self._report_loss()
            with self._counts_lock:
                self._num_dropped_lines += unwritten.count(b"\n")
                self._num_buffered_bytes -= len(batch)
            time.sleep(BATCH_SECONDS)

    def _report_loss(self) -> None:
        num_lines = self._num_dropped_lines
        if not (num_lines and self._describe_loss and self._at_line_start):
            return
        unwritten = self._write_through(self._describe_loss(num_lines))
        if not unwritten:
            with self._counts_lock:
                self._num_dropped_lines -= num_lines

    def _write_through(self, data: bytes) -> bytes:
        """Blocks for as long as the descriptor does. Returns the part of `data` that an error left unwritten."""
        with suppress(OSError):
            if self._last_write_failed and not self._at_line_start:
                self._write_some(b"\n")  # ends the line that the error cut short
            while data:
                data = data[self._write_some(data) :]
        self._last_write_failed = bool(data)
        return data

    def _write_some(self, data: bytes) -> int:
        while True:
            try:
                num_written = os.write(self._descriptor, data)
            except BlockingIOError:  # another process that shares the descriptor has made it non-blocking
                select.select([], [self._descriptor], [])
            else:
                self._at_line_start = data.endswith(b"\n", 0, num_written)
                return num_written
