"""A worker with no model, for measuring everything else.

python -m benchmarks.fake_worker BUS [SECONDS_PER_STEP]
"""

import itertools
import os
import random
import sys
import time

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import Core, ServiceLoop
from tokenbus_common.logs import configure_logging
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, Capacity, InitProcessGroup, Ready, RegisterRank, Welcome
from tokenbus_common.protocol.steps import Step, StepResult
from tokenbus_common.settings import BusSettings, ProcessSettings

# A GPU's default batch, and about the KV cache that 80 GB leave beside an 8B model.
CAPACITY = Capacity(num_blocks=30_000, max_batch_size=256, max_batch_tokens=8192)
TOKEN_IDS = range(1000, 30_000)
TOKEN_CYCLE_LENGTH = 4099  # A prime, so that no batch size makes a sequence repeat one token.


class FakeWorker(Core):
    """Answers each step with random tokens, after `seconds_per_step`."""

    def __init__(self, name: str, capacity: Capacity = CAPACITY, seconds_per_step: float = 0) -> None:
        self._name = name
        self._capacity = capacity
        self._seconds_per_step = seconds_per_step
        self._token_ids = itertools.cycle(random.Random(name).choices(TOKEN_IDS, k=TOKEN_CYCLE_LENGTH))
        self._num_prefill_tokens: dict[int, int] = {}  # Yet to be computed, by the id of each sequence in prefill.

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Step():
                return [(HUB, self._run_step(message))] if message.sequence_ids else []
            case Welcome():
                weights_digest = message.model.weights_digest or ""
                registration = RegisterRank(
                    group=self._name,
                    rank=0,
                    world_size=1,
                    weights_digest=weights_digest,
                    numerics_id="none",
                    kv_format="none",
                )
                return [(HUB, registration)]
            case InitProcessGroup():
                return [(HUB, Ready(capacity=self._capacity))]
        return []

    def reset(self, now: float) -> None:
        self._num_prefill_tokens.clear()

    def _run_step(self, step: Step) -> StepResult:
        if self._seconds_per_step:
            time.sleep(self._seconds_per_step)
        for sequence_id in step.removed_ids:
            self._num_prefill_tokens.pop(sequence_id, None)
        for new in step.new_sequences:
            self._num_prefill_tokens[new.sequence_id] = len(new.token_ids) - new.num_computed_tokens
        sampled_ids = step.sequence_ids
        if self._num_prefill_tokens:
            self._advance_prefills(step)
            sampled_ids = [sequence_id for sequence_id in sampled_ids if sequence_id not in self._num_prefill_tokens]
        token_ids = list(itertools.islice(self._token_ids, len(sampled_ids)))
        return StepResult(number=step.number, sequence_ids=sampled_ids, token_ids=token_ids, stopped_ids=[])

    def _advance_prefills(self, step: Step) -> None:
        num_scheduled_tokens = dict(zip(step.sequence_ids, step.num_scheduled_tokens, strict=True))
        for sequence_id in list(self._num_prefill_tokens):
            self._num_prefill_tokens[sequence_id] -= num_scheduled_tokens.get(sequence_id, 0)
            if self._num_prefill_tokens[sequence_id] <= 0:
                del self._num_prefill_tokens[sequence_id]


def main(bus: str, seconds_per_step: str = "0") -> None:
    process = ProcessSettings(log_level="error")
    configure_logging("worker", process)
    core = FakeWorker(str(os.getpid()), seconds_per_step=float(seconds_per_step))
    ServiceLoop("worker", core, BusAddress.parse(BusSettings(bus=bus)), Heartbeater(process)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
