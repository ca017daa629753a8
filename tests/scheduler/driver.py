"""A scheduler with a gateway and a detokenizer, driven message by message."""

import itertools

from tests.simulation.fakes import ADAPTED
from tokenbus_common.protocol.control import HUB, PROTOCOL, Capacity, Hello, MemberInfo, Ready, RegisterRank
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import Step, StepResult
from tokenbus_scheduler.core import Scheduler


class Driver:
    def __init__(self):
        self.core = Scheduler(ADAPTED, MemberInfo(role="scheduler", id=HUB, host="", pid=0))
        self.now, self.mail, self.attempts = 0.0, [], itertools.count()
        for role in ("gateway", "detokenizer"):
            self.send(role, Hello(protocol=PROTOCOL, role=role, host="", pid=0), Ready())

    def send(self, sender, *messages):
        for message in messages:
            self.mail += self.core.receive(sender, message, self.now)

    def offer(self, name, **fields):
        offer = RegisterRank(
            **{"group": name, "rank": 0, "world_size": 1, "weights_digest": "0", "numerics_id": "same", **fields}
        )
        self.send(name, Hello(protocol=PROTOCOL, role="worker", host="", pid=0), offer)

    def worker(self, name, numerics_id="same", **sizes):
        self.offer(name, numerics_id=numerics_id)
        self.send(
            name, Ready(capacity=Capacity(**{"num_blocks": 50, "max_batch_size": 8, "max_batch_tokens": 64, **sizes}))
        )
        return self

    def submit(self, prompt, max_tokens=10, tenant="", adapter=None, **fields):
        route = Route(
            request_id="", attempt=next(self.attempts), gateway="gateway", detokenizer="detokenizer", tenant=tenant
        )
        sampling = SamplingParams(max_tokens=max_tokens, **fields)
        ask = {"prompt_token_ids": prompt, "output_token_ids": [], "sampling": sampling, "adapter_index": adapter}
        self.send("", Submit(route=route, stop_token_ids=[], recovery_timeout=60, **ask))

    def take(self, kind, receiver=None):
        self.mail += self.core.tick(self.now)
        taken = [each for each in self.mail if isinstance(each[1], kind) and receiver in (None, each[0])]
        self.mail = [each for each in self.mail if each not in taken]
        return [message for _, message in taken]

    def answer(self, worker, *sequences, stopped=(), **fields):
        tokens = [7] * len(sequences)
        self.send(worker, StepResult(number=0, sequence_ids=sequences, token_ids=tokens, stopped_ids=stopped, **fields))

    def finish(self, worker="a"):
        """Answer every step, with no drafts, until there are no more. Returns those steps."""
        steps, unsent = self.take(Step), {}
        for step in steps:
            unsent.update(
                {join.sequence_id: len(join.token_ids) - join.num_computed_tokens for join in step.new_sequences}
            )
            for sequence, count in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
                unsent[sequence] -= count
            self.answer(worker, *(sequence for sequence in step.sequence_ids if unsent[sequence] <= 0))
            steps += self.take(Step)
        return steps

    def serve(self, prompt, max_tokens=1, **fields):
        self.submit(prompt, max_tokens, **fields)
        return self.finish()
