"""Writes a record. The scheduler's thread only appends to a bounded queue, and a thread of its own waits for the disk.

A replay needs every entry from the start, so at any limit or error the record stops for good.
"""

import re
import tempfile
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import msgpack

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Message, encode
from tokenbus_common.protocol.control import MemberInfo, Welcome
from tokenbus_common.protocol.steps import StepResult
from tokenbus_common.settings import RecordSettings
from tokenbus_scheduler.record import file_format
from tokenbus_scheduler.record.file_format import END, RECEIVED, SENT, TICK, Entry, Header, pack_block

WRITE_INTERVAL_SECONDS = 0.2  # A scheduler that is killed loses this much of its record.
CLOSE_TIMEOUT_SECONDS = 1.0  # That a stalled disk may delay the scheduler's exit.
MAX_QUEUED_BYTES = 48 << 20  # Below MAX_BLOCK_BYTES, since the whole queue may become one block.
ENTRY_BYTES = 200  # Of memory for a queued entry, beside its payload.
END_BLOCK_BYTES = 256  # Of the size limit, kept for the block that says why the record ends.
MAX_NAME_CHARS = 64  # Of the model's name in the file's.


class Recorder:
    """The Observer of a scheduler's core, which begins a new file in `folder`. Raises FatalError if it cannot."""

    def __init__(self, folder: Path, max_bytes: int, welcome: Welcome, own_info: MemberInfo) -> None:
        self._max_bytes = max_bytes
        self._queue: deque[Entry] = deque()
        self._num_queued_bytes = 0  # Since the start. Only the scheduler's thread changes it.
        self._num_dequeued_bytes = 0  # Since the start. Only the writer's thread changes it.
        self._num_file_bytes = 0
        self._last_sent = b""
        self._is_busy = False  # Whether a step has ended since the last block.
        self._stop_cause = ""
        self._stopped = threading.Event()
        self._deflater = zlib.compressobj()
        try:
            self.path, self._file = _create_file(folder, welcome.model.name)
            version = file_format.UINT32.pack(file_format.FORMAT_VERSION)
            self._write(file_format.MAGIC + version + pack_block(encode(_header(welcome, own_info))))
        except OSError as error:
            raise FatalError(f"--record: cannot write to the folder {folder}: {error.strerror}") from None
        log.info("recording", file=str(self.path))
        self._writer = threading.Thread(target=self._run_writer, name="record", daemon=True)
        self._writer.start()

    def on_receive(self, sender: str, message: Message, payload: bytes, now: float) -> None:
        if type(message) is StepResult:
            self._is_busy = True
        self._append((RECEIVED, now, sender, payload), len(payload))

    def on_tick(self, now: float) -> None:
        self._append((TICK, now, None, None), 0)

    def on_send(self, receiver: str, payload: bytes) -> None:
        if payload == self._last_sent:
            self._append((SENT, None, receiver, None), 0)
        else:
            self._last_sent = payload
            self._append((SENT, None, receiver, payload), len(payload))

    def close(self, cause: str = "the scheduler was stopped") -> None:
        self._stop_cause = self._stop_cause or cause
        self._stopped.set()
        self._writer.join(CLOSE_TIMEOUT_SECONDS)

    def _append(self, entry: Entry, num_payload_bytes: int) -> None:
        if self._stop_cause:
            return
        num_queued_bytes = self._num_queued_bytes + ENTRY_BYTES + num_payload_bytes
        if num_queued_bytes - self._num_dequeued_bytes > MAX_QUEUED_BYTES:
            self._stop(f"more than {MAX_QUEUED_BYTES >> 20} MiB were waiting for the disk")
            return
        self._queue.append(entry)
        self._num_queued_bytes = num_queued_bytes

    def _stop(self, cause: str) -> None:
        self._stop_cause = cause
        self._stopped.set()
        log.warning("the record has stopped, and the server goes on", cause=cause, file=str(self.path))

    def _run_writer(self) -> None:
        try:
            is_last_block = False
            while not is_last_block:
                is_last_block = self._stopped.wait(WRITE_INTERVAL_SECONDS)
                if not self._write_queued():
                    self._stop(f"it reached --record-size, {self._max_bytes} bytes")
                    break
            self._write(pack_block(msgpack.packb([(END, None, None, self._stop_cause.encode())])))
        except OSError as error:
            self._stop(f"it cannot be written: {error.strerror}")
        self._queue.clear()
        with suppress(OSError):
            self._file.close()

    def _write_queued(self) -> bool:
        """Write what is queued as one block. Returns False if the size limit leaves no room for it."""
        num_queued_bytes = self._num_queued_bytes  # Read first, so that it counts no entry that stays in the queue.
        entries = [self._queue.popleft() for _ in range(len(self._queue))]
        if not entries:
            return True
        body = msgpack.packb(entries)
        # An idle scheduler repeats itself, and has time. Deflating a step would take about as long as scheduling it.
        is_deflated = not self._is_busy
        self._is_busy = False
        if is_deflated:
            body = self._deflater.compress(body) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
        block = pack_block(body, is_deflated)
        if self._num_file_bytes + len(block) + END_BLOCK_BYTES > self._max_bytes:
            return False
        self._write(block)
        self._num_dequeued_bytes = num_queued_bytes
        return True

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._num_file_bytes += len(data)


def _create_file(folder: Path, model_name: str) -> tuple[Path, FileIO]:
    """A file with a new name, which only this user can read."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = re.sub(r"\W+", "-", model_name, flags=re.ASCII)[-MAX_NAME_CHARS:].strip("-")
    start = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    descriptor, path = tempfile.mkstemp(prefix=f"{start}-{name}-", suffix=".record", dir=folder)
    return Path(path), FileIO(descriptor, "w")


def _header(welcome: Welcome, own_info: MemberInfo) -> Header:
    return Header(
        release=file_format.release(),
        code_digest=file_format.code_digest(),
        model=welcome.model.name,
        host=own_info.host,
        pid=own_info.pid,
        start_time=time.monotonic(),
        start_unix_time=time.time(),
        welcome=encode(welcome),
        own_info=encode(own_info),
    )


@contextmanager
def recording(settings: RecordSettings, welcome: Welcome, own_info: MemberInfo) -> Iterator[Recorder | None]:
    """A Recorder for the length of the block, or None without --record."""
    if settings.record is None:
        yield None
        return
    recorder = Recorder(settings.record, int(settings.record_size * 2**30), welcome, own_info)
    try:
        yield recorder
    except BaseException as error:
        recorder.close(f"the scheduler failed with {type(error).__name__}")
        raise
    recorder.close()
