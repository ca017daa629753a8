"""Recording a torch trace of the next steps, for an operator.

Ending a recording holds the GIL, and with it the heartbeat, for a time that grows with the events recorded. So the
worker is excused from its heartbeat while it profiles. And since its streams and the other ranks wait as well, a trace
is made in short parts, each sent as it ends.
"""

import gzip
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

PART_SHARE = 1 / 16  # of the member timeout, that the steps of one part may take to launch
MAX_PART_BYTES = MAX_MESSAGE_BYTES // 2


@dataclass
class _Order:
    operator: str
    steps: int  # still to record
    deadline: float
    part_seconds: float
    failure: str | None = None


@dataclass
class _Part:
    recording: profile
    steps: int = 0
    seconds: float = 0.0


class Profiler:
    def __init__(self, place: torch.device) -> None:
        self._activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if place.type == "cuda" else [])]
        self._order: _Order | None = None
        self._part: _Part | None = None

    def begin(self, operator: str, asked: Profile, shared: SharedSettings, now: float) -> Outbox:
        """The latest order wins: a worker cannot tell whether the operator of an earlier one is still there."""
        earlier = self._order
        self.drop()
        self._order = _Order(operator, asked.steps, now + asked.seconds, PART_SHARE * shared.member_timeout)
        log.info("profiling", steps=asked.steps)
        ousted: Outbox = (
            [(earlier.operator, TracePart(last=True, failure="another operator took over"))] if earlier else []
        )
        return [*ousted, (HUB, ExtendTimeout(seconds=shared.step_timeout))]

    def cancel(self, operator: str) -> Outbox:
        if self._order is None or self._order.operator != operator:
            return []
        self.drop()
        return [(HUB, ExtendTimeout(seconds=0))]

    def drop(self) -> None:
        part, self._order, self._part = self._part, None, None
        if part:
            with suppress(RuntimeError):  # nobody waits for it
                part.recording.stop()

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        if self._order is None or (part := self._open_part(self._order)) is None:
            yield
            return
        started = time.monotonic()
        with record_function(
            f"step {step.number}: {len(step.sequence_ids)} sequences, {sum(step.num_scheduled_tokens)} tokens"
        ):
            yield
        self._order.steps -= 1
        part.steps += 1
        part.seconds += time.monotonic() - started

    def tick(self, now: float) -> Outbox:
        if (order := self._order) is None:
            return []
        part, last = self._part, order.steps <= 0 or now >= order.deadline
        news = TracePart(last=True, failure=order.failure)
        if part and (last or part.seconds >= order.part_seconds):
            self._part = None
            try:
                news = TracePart(steps=part.steps, gzipped=_export(part.recording), last=last)
            except (OSError, RuntimeError) as error:  # no trace is worth the requests under way
                news = TracePart(last=True, failure=str(error))
        elif not (last or order.failure):
            return []
        if not news.last:
            return [(order.operator, news)]
        self._order = None
        return [(order.operator, news), (HUB, ExtendTimeout(seconds=0))]

    def _open_part(self, order: _Order) -> _Part | None:
        if self._part is None and not order.failure:
            try:
                recording = profile(activities=self._activities)
                recording.start()
                self._part = _Part(recording)
            except RuntimeError as error:
                order.failure = str(error)
        return self._part


def _export(recording: profile) -> bytes:
    recording.stop()
    with tempfile.TemporaryDirectory(prefix="trace-") as folder:
        file = Path(folder, "trace.json")
        recording.export_chrome_trace(str(file))
        gzipped = gzip.compress(file.read_bytes(), compresslevel=1)
    if len(gzipped) > MAX_PART_BYTES:
        raise RuntimeError(f"a part of the trace has {len(gzipped)} bytes, which is too much for the bus")
    return gzipped
