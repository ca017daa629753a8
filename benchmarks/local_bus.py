"""The scheduler's core and some workers' cores in one process, with a clock on the scheduler's share."""

import itertools
import time
from collections import deque

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.protocol.codec import Message, decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Hello, MemberInfo, Ready, Role, Welcome
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import Step
from tokenbus_scheduler.core import Scheduler


class LocalBus:
    """What the scheduler sends to the gateway and the detokenizer is packed and then dropped."""

    def __init__(self, welcome: Welcome, workers: dict[str, Core]) -> None:
        self.scheduler = Scheduler(welcome, MemberInfo(role="scheduler", id=HUB, host="", pid=0))
        self.seconds = 0.0  # of CPU in the scheduler: unpacking, its core, and packing
        self.rows = 0  # of the steps that were answered
        self._workers, self._attempts = workers, itertools.count(1 << 61)
        self._for_workers: deque[tuple[str, bytes]] = deque()
        roles: dict[str, Role] = {"gateway": "gateway", "detokenizer": "detokenizer"}
        for name, role in (roles | dict.fromkeys(workers, "worker")).items():
            self._send(name, Hello(protocol=PROTOCOL, role=role, host="", pid=0))
        for name in roles:
            self._send(name, Ready())
        while self._for_workers:
            self.turn()

    def submit(self, prompt: list[int], sampling: SamplingParams) -> None:
        route = Route(request_id="0" * 24, attempt=next(self._attempts), gateway="gateway", detokenizer="detokenizer")
        self._send(
            "",
            Submit(
                route=route,
                prompt_token_ids=prompt,
                output_token_ids=[],
                sampling=sampling,
                stop_token_ids=[],
                recovery_timeout=60,
            ),
        )

    def turn(self) -> None:
        """The worker that has waited longest takes one message."""
        name, packed = self._for_workers.popleft()
        worker, message, now = self._workers[name], decode(packed), time.monotonic()
        self.rows += len(message.sequence_ids) if isinstance(message, Step) else 0
        for _, answer in [*worker.receive(HUB, message, now), *worker.tick(now)]:
            self._send(name, answer)

    def _send(self, sender: str, message: Message) -> None:
        packed, now, began = encode(message), time.monotonic(), time.thread_time()
        mail = [*self.scheduler.receive(sender, decode(packed), now), *self.scheduler.tick(now)]
        sent = [(receiver, encode(each)) for receiver, each in mail]
        self.seconds += time.thread_time() - began
        self._for_workers.extend(each for each in sent if each[0] in self._workers)
