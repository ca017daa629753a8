"""The scheduler's core and some workers' cores in one process, with the scheduler's CPU time counted."""

import itertools
import time
from collections import deque

from tokenbus_common.bus.service_loop import Core, Observer
from tokenbus_common.protocol.codec import Message, decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Hello, MemberInfo, Ready, Role, Welcome
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import Step
from tokenbus_scheduler.core import Scheduler

FIRST_ATTEMPT = 1 << 61  # Attempt ids as large as a gateway's take as long to pack.


class LocalBus:
    """What the scheduler sends to the gateway and the detokenizer is packed and then dropped."""

    def __init__(self, welcome: Welcome, workers: dict[str, Core]) -> None:
        self.scheduler = Scheduler(welcome, MemberInfo(role="scheduler", id=HUB, host="", pid=0))
        self.cpu_seconds = 0.0  # The scheduler's: unpacking, its core, and packing.
        self.observer_cpu_seconds = 0.0
        self.num_rows = 0  # Of the steps that the workers have answered.
        self.observer: Observer | None = None
        self._workers = workers
        self._attempts = itertools.count(FIRST_ATTEMPT)
        self._worker_inbox: deque[tuple[str, bytes]] = deque()

        roles: tuple[Role, ...] = ("gateway", "detokenizer")
        for role in roles:
            self._send(role, Hello(protocol=PROTOCOL, role=role, host="", pid=0))
            self._send(role, Ready())
        for name in workers:
            self._send(name, Hello(protocol=PROTOCOL, role="worker", host="", pid=0))
        while self._worker_inbox:
            self.deliver_next()

    def submit(self, prompt: list[int], sampling: SamplingParams) -> None:
        route = Route(request_id="0" * 24, attempt=next(self._attempts), gateway="gateway", detokenizer="detokenizer")
        submit = Submit(
            route=route,
            prompt_token_ids=prompt,
            output_token_ids=[],
            sampling=sampling,
            stop_token_ids=[],
            recovery_timeout=60,
        )
        self._send("tokenizer", submit)

    def deliver_next(self) -> None:
        """Deliver the oldest message for any worker, and pass the worker's answers to the scheduler."""
        name, packed = self._worker_inbox.popleft()
        worker = self._workers[name]
        message = decode(packed)
        if isinstance(message, Step):
            self.num_rows += len(message.sequence_ids)
        now = time.monotonic()
        for _, answer in worker.receive(HUB, message, now) + worker.tick(now):
            self._send(name, answer)

    def _send(self, sender: str, message: Message) -> None:
        packed = encode(message)
        now = time.monotonic()
        start_time = time.thread_time()
        outbox = self.scheduler.receive(sender, decode(packed), now) + self.scheduler.tick(now)
        packed_outbox = [(receiver, encode(outgoing)) for receiver, outgoing in outbox]
        self.cpu_seconds += time.thread_time() - start_time
        if self.observer:
            start_time = time.thread_time()
            self.observer.on_receive(sender, message, packed, now)
            self.observer.on_tick(now)
            for receiver, outgoing_bytes in packed_outbox:
                self.observer.on_send(receiver, outgoing_bytes)
            self.observer_cpu_seconds += time.thread_time() - start_time
        for receiver, outgoing_bytes in packed_outbox:
            if receiver in self._workers:
                self._worker_inbox.append((receiver, outgoing_bytes))
