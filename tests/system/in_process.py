"""The real scheduler and one real worker in this process, with no sockets."""

import itertools
from collections import deque

from tests.scheduler.driver import hello
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.control import HUB, MemberInfo, MemberLeft, Ready, Welcome
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.records import Route
from tokenbus_common.settings import ModelSource, RankSettings, WorkerSettings
from tokenbus_scheduler.core import Scheduler
from tokenbus_worker.core import Worker

SECONDS_PER_TURN = 0.001  # of the worker; no timeout plays a part here


class InProcessBus:
    """It stands in for the gateway and the detokenizer. A subclass submits requests, and gives the worker its turns."""

    def __init__(self, model_info, shared, **worker_settings):
        self.worker_settings = WorkerSettings(**{"device": "cpu", "threads": 1, **worker_settings})
        scheduler_info = MemberInfo(role="scheduler", id=HUB, host="", pid=0)
        self.scheduler = Scheduler(Welcome(model=model_info, settings=shared), scheduler_info)
        self.now = 0.0
        self.replies = {}  # by attempt: (token id, logprob) for each token
        self._ids = itertools.count()
        for role in ("gateway", "detokenizer"):
            self.tell_scheduler(role, hello(role))
            self.tell_scheduler(role, Ready())
        self._start_worker()

    def kill_worker(self):
        """Another takes its place."""
        self.tell_scheduler(self.worker_id, MemberLeft(reason="killed"))
        self._start_worker()

    def new_route(self):
        attempt = next(self._ids)
        self.replies[attempt] = []
        return Route(request_id="", attempt=attempt, gateway="gateway", detokenizer="detokenizer")

    def tell_scheduler(self, sender, message):
        for receiver, sent in self.scheduler.receive(sender, message, self.now) + self.scheduler.tick(self.now):
            self.observe(sent)
            if receiver.startswith("worker"):
                self.worker_inbox.append(decode(encode(sent)))
            elif isinstance(sent, Tokens):
                for row, attempt in enumerate(sent.attempts):
                    logprob = sent.logprobs[row].logprob if row in sent.logprobs else None
                    self.replies[attempt].append((sent.token_ids[row], logprob))

    def observe(self, message):
        """Called with every message that the scheduler sends."""

    def _start_worker(self):
        self.worker = Worker(ModelSource(), self.worker_settings, RankSettings())
        self.worker_id = f"worker{next(self._ids)}"
        self.worker_inbox = deque()
        self.tell_scheduler(self.worker_id, hello("worker"))
