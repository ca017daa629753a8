"""A scheduler with a gateway and a detokenizer, which a test drives message by message."""

import itertools

from tests.simulation.toy_model import WELCOME
from tokenbus_common.protocol.control import HUB, PROTOCOL, Capacity, Hello, MemberInfo, Ready, RegisterRank
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import Step, StepResult
from tokenbus_scheduler.core import Scheduler

SAMPLED_TOKEN_ID = 7
RECOVERY_TIMEOUT = 60


def hello(role):
    return Hello(protocol=PROTOCOL, role=role, host="", pid=0)


def new_sequences(steps):
    return list(itertools.chain.from_iterable(step.new_sequences for step in steps))


def num_cached_tokens(steps):
    """Where each sequence that the steps admit begins to compute."""
    return [new.num_computed_tokens for new in new_sequences(steps)]


class Driver:
    """Attempts are numbered from 0 as they are submitted, and a group's sequence ids from 0 as they are admitted."""

    def __init__(self, welcome=WELCOME, **scheduler_options):
        own_info = MemberInfo(role="scheduler", id=HUB, host="", pid=0)
        self.scheduler = Scheduler(welcome, own_info, **scheduler_options)
        self.now = 0.0
        self.weights = {}  # By tenant.
        self._outbox = []
        self._attempts = itertools.count()
        for role in ("gateway", "detokenizer"):
            self.send(role, hello(role), Ready())

    def send(self, sender, *messages):
        for message in messages:
            self._outbox += self.scheduler.receive(sender, message, self.now)

    def register_rank(self, name, **fields):
        defaults = {"group": name, "rank": 0, "world_size": 1, "weights_digest": "0", "numerics_id": "same"}
        self.send(name, hello("worker"), RegisterRank(**defaults | fields))

    def add_worker(self, name="worker", numerics_id="same", **capacity):
        """A worker that is a group by itself."""
        defaults = {"num_blocks": 50, "max_batch_size": 8, "max_batch_tokens": 64}
        self.register_rank(name, numerics_id=numerics_id)
        self.send(name, Ready(capacity=Capacity(**defaults | capacity)))
        return self

    def group(self, name="worker"):
        return self.scheduler.membership.groups[name]

    def submit(
        self,
        prompt,
        max_tokens=10,
        *,
        output=(),
        grammar=None,
        tenant="",
        adapter=None,
        stop_ids=(),
        images=(),
        **sampling,
    ):
        attempt = next(self._attempts)
        route = Route(request_id="", attempt=attempt, gateway="gateway", detokenizer="detokenizer", tenant=tenant)
        submit = Submit(
            route=route.model_copy(update={"weight": self.weights.get(tenant)}),
            prompt_token_ids=prompt,
            output_token_ids=output,
            sampling=SamplingParams(max_tokens=max_tokens, **sampling),
            stop_token_ids=stop_ids,
            recovery_timeout=RECOVERY_TIMEOUT,
            grammar=grammar,
            adapter=adapter,
            images=images,
        )
        self.send("tokenizer", submit)

    def tick(self):
        self._outbox += self.scheduler.tick(self.now)

    def take(self, message_type, receiver=None):
        """Tick, and return the messages of this type that have not been taken yet."""
        self.tick()
        taken = []
        kept = []
        for addressee, message in self._outbox:
            if isinstance(message, message_type) and receiver in (None, addressee):
                taken.append(message)
            else:
                kept.append((addressee, message))
        self._outbox = kept
        return taken

    def complete_step(self, sampled_ids, worker="worker", stopped_ids=(), **fields):
        """Send the result of the worker's oldest step, with a token for each entry of `sampled_ids`."""
        token_ids = [SAMPLED_TOKEN_ID] * len(sampled_ids)
        result = StepResult(number=0, sequence_ids=sampled_ids, token_ids=token_ids, stopped_ids=stopped_ids, **fields)
        self.send(worker, result)

    def run_until_idle(self, worker="worker"):
        """Complete every step, with no draft tokens, until there are no more. Returns the steps."""
        steps = self.take(Step)
        num_uncomputed = {}  # By sequence id.
        for step in steps:  # The list grows as the loop runs.
            for new in step.new_sequences:
                num_uncomputed[new.sequence_id] = len(new.token_ids) - new.num_computed_tokens
            for sequence_id, num_tokens in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
                num_uncomputed[sequence_id] -= num_tokens
            sampled_ids = [sequence_id for sequence_id in step.sequence_ids if num_uncomputed[sequence_id] <= 0]
            self.complete_step(sampled_ids, worker)
            steps += self.take(Step)
        return steps

    def serve(self, prompt, max_tokens=1, **fields):
        """Run one request to its end. Returns its steps."""
        self.submit(prompt, max_tokens, **fields)
        return self.run_until_idle()
