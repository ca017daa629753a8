"""Noticing that a process's main thread has stopped making progress."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

NUM_FRAMES_SHOWN = 6

_pauses: list[None] = []  # one entry for each open `watchdog_paused` block, in any thread


@contextmanager
def watchdog_paused() -> Iterator[None]:
    """For work that may rightly take any time and has timeouts of its own, such as a download."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


class Watchdog:
    """The main thread calls `progress`, and another thread calls `check` at intervals."""

    def __init__(self) -> None:
        self._progress_count = 0
        self._checked_count = 0
        self._seconds_without_progress = 0.0

    def progress(self) -> None:
        self._progress_count += 1

    def check(self, interval: float) -> float:
        """The seconds without progress. They are a sum of intervals, so a pause of the whole process is left out."""
        progress_count = self._progress_count
        if _pauses or progress_count != self._checked_count:
            self._seconds_without_progress = 0.0
        else:
            self._seconds_without_progress += interval
        self._checked_count = progress_count
        return self._seconds_without_progress


def main_thread_stack() -> list[str]:
    """The main thread's innermost frames, without their variables."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    frames = traceback.extract_stack(frame, limit=NUM_FRAMES_SHOWN)
    return [f"{entry.filename}:{entry.lineno} in {entry.name}" for entry in frames]
