"""Recording a torch trace of the next steps, for `tokenbus profile`.

Stopping a recording holds the GIL, and with it the heartbeat, for a time that grows with the number of events. The
worker therefore extends its timeout while it profiles. Its streams and the other ranks wait as well, so a trace is
recorded in short parts, and every part is sent as soon as it ends.
"""

import gzip
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import MAX_MESSAGE_BYTES, Outbox
from tokenbus_common.protocol.control import HUB, ExtendTimeout
from tokenbus_common.protocol.operator import Profile, TracePart
from tokenbus_common.protocol.steps import Step
from tokenbus_common.settings import SharedSettings

PART_TIMEOUT_FRACTION = 1 / 16  # a part ends once launching its steps has taken this fraction of the member timeout
MAX_PART_BYTES = MAX_MESSAGE_BYTES // 2


@dataclass
class _Trace:
    """The trace that an operator has asked for."""

    operator: str
    num_steps_left: int
    deadline: float
    max_part_seconds: float
    failure: str | None = None


@dataclass
class _Part:
    """The part of the trace that is being recorded."""

    recording: profile
    num_steps: int = 0
    seconds: float = 0.0


class Profiler:
    def __init__(self, device: torch.device) -> None:
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._trace: _Trace | None = None
        self._part: _Part | None = None

    def start(self, operator: str, request: Profile, settings: SharedSettings, now: float) -> Outbox:
        """The latest request wins, because a worker cannot tell whether an earlier operator is still there."""
        outbox: Outbox = []
        if self._trace:
            outbox.append((self._trace.operator, TracePart(last=True, failure="another operator took over")))
        self.discard()
        self._trace = _Trace(
            operator=operator,
            num_steps_left=request.steps,
            deadline=now + request.seconds,
            max_part_seconds=PART_TIMEOUT_FRACTION * settings.member_timeout,
        )
        log.info("profiling", steps=request.steps)
        outbox.append((HUB, ExtendTimeout(seconds=settings.step_timeout)))
        return outbox

    def cancel(self, operator: str) -> Outbox:
        if self._trace is None or self._trace.operator != operator:
            return []
        self.discard()
        return [(HUB, ExtendTimeout(seconds=0))]

    def discard(self) -> None:
        """Stop profiling, and send nothing."""
        if self._part:
            with suppress(RuntimeError):  # nobody waits for this recording
                self._part.recording.stop()
        self._part = None
        self._trace = None

    def record_step(self, step: Step) -> AbstractContextManager[None]:
        """Record the block as this step, if a trace is wanted."""
        return self._record_step(step, self._trace) if self._trace else nullcontext()

    @contextmanager
    def _record_step(self, step: Step, trace: _Trace) -> Iterator[None]:
        part = self._current_part(trace)
        if part is None:
            yield
            return
        start_time = time.monotonic()
        label = f"step {step.number}: {len(step.sequence_ids)} sequences, {sum(step.num_scheduled_tokens)} tokens"
        with record_function(label):
            yield
        trace.num_steps_left -= 1
        part.num_steps += 1
        part.seconds += time.monotonic() - start_time

    def tick(self, now: float) -> Outbox:
        """Send a part that is long enough, and end a trace that is complete, overdue or has failed."""
        trace = self._trace
        if trace is None:
            return []
        is_last = trace.num_steps_left <= 0 or now >= trace.deadline
        part = self._part
        if part and (is_last or part.seconds >= trace.max_part_seconds):
            self._part = None
            message = _finish_part(part, is_last)
        elif is_last or trace.failure:
            message = TracePart(last=True, failure=trace.failure)
        else:
            return []

        outbox: Outbox = [(trace.operator, message)]
        if message.last:
            self._trace = None
            outbox.append((HUB, ExtendTimeout(seconds=0)))
        return outbox

    def _current_part(self, trace: _Trace) -> _Part | None:
        """The part under way or else a new one. None if torch cannot record."""
        if self._part is None and not trace.failure:
            try:
                recording = profile(activities=self._activities)
                recording.start()
                self._part = _Part(recording)
            except RuntimeError as error:
                trace.failure = str(error)
        return self._part


def _finish_part(part: _Part, is_last: bool) -> TracePart:
    try:
        return TracePart(steps=part.num_steps, gzipped=_export(part.recording), last=is_last)
    except (OSError, RuntimeError) as error:  # a failed trace must not harm the running requests
        return TracePart(last=True, failure=str(error))


def _export(recording: profile) -> bytes:
    """Stop the recording. Returns it in Chrome's trace format, gzipped."""
    recording.stop()
    with tempfile.TemporaryDirectory(prefix="trace-") as folder:
        file = Path(folder, "trace.json")
        recording.export_chrome_trace(str(file))
        gzipped = gzip.compress(file.read_bytes(), compresslevel=1)
    if len(gzipped) > MAX_PART_BYTES:
        raise RuntimeError(f"a part of the trace has {len(gzipped)} bytes, which is too much for the bus")
    return gzipped
