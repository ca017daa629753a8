"""A worker with no model, for measuring everything else.

python -m benchmarks.stand_in BUS [SECONDS_PER_STEP]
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

# A GPU's default batch, and about the cache that 80 GB leave beside an 8B model.
CAPACITY = Capacity(num_blocks=30_000, max_batch_size=256, max_batch_tokens=8192)
TOKEN_IDS = range(1000, 30_000)


class StandIn(Core):
    def __init__(self, name: str, capacity: Capacity = CAPACITY, seconds_per_step: float = 0) -> None:
        self._name, self._capacity, self._seconds_per_step = name, capacity, seconds_per_step
        self._tokens = itertools.cycle(random.Random(name).choices(TOKEN_IDS, k=4099))
        self._in_prompt: dict[int, int] = {}  # by sequence, the tokens that it has yet to compute

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Step():
                return [(HUB, self._answer(message))]
            case Welcome():
                weights = message.model.weights_digest or ""
                return [
                    (
                        HUB,
                        RegisterRank(
                            group=self._name, rank=0, world_size=1, weights_digest=weights, numerics_id="none"
                        ),
                    )
                ]
            case InitProcessGroup():
                return [(HUB, Ready(capacity=self._capacity))]
        return []

    def reset(self, now: float) -> None:
        self._in_prompt.clear()

    def _answer(self, step: Step) -> StepResult:
        if self._seconds_per_step:
            time.sleep(self._seconds_per_step)
        in_prompt, sampled = self._in_prompt, step.sequence_ids
        for sequence in step.removed_ids:
            in_prompt.pop(sequence, None)
        in_prompt.update(
            {join.sequence_id: len(join.token_ids) - join.num_computed_tokens for join in step.new_sequences}
        )
        if in_prompt:
            counts = dict(zip(step.sequence_ids, step.num_scheduled_tokens, strict=True))
            left = {sequence: tokens - counts.get(sequence, 0) for sequence, tokens in in_prompt.items()}
            self._in_prompt = {sequence: tokens for sequence, tokens in left.items() if tokens > 0}
            sampled = [sequence for sequence in sampled if sequence not in self._in_prompt]
        tokens = list(itertools.islice(self._tokens, len(sampled)))
        return StepResult(number=step.number, sequence_ids=sampled, token_ids=tokens, stopped_ids=[])


def main(bus: str, seconds_per_step: str = "0") -> None:
    process = ProcessSettings(log_level="error")
    configure_logging("worker", process)
    core = StandIn(str(os.getpid()), seconds_per_step=float(seconds_per_step))
    ServiceLoop("worker", core, BusAddress.parse(BusSettings(bus=bus)), Heartbeater(process)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
