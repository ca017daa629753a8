"""The scheduler's CPU time for a step of 256 sequences, and how it grows with groups, queue and cache.

python -m benchmarks.scheduler [CASE ...]
"""

import gc
import random
import statistics
import sys
from dataclasses import dataclass

from benchmarks.local_bus import LocalBus
from benchmarks.stand_in import CAPACITY, TOKEN_IDS, StandIn
from tokenbus_common.logs import configure_logging
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.settings import ProcessSettings, SharedSettings
from tokenbus_scheduler.kv_cache.block_pool import BlockPool

CARD = ModelInfo(
    name="none",
    source="none",
    commit=None,
    fingerprint="",
    weights_digest="",
    random_weights=True,
    vocab_size=TOKEN_IDS.stop,
    eos_token_ids=[],
    max_input_tokens=8191,
    max_total_tokens=8192,
)
LENGTHS = 100, 1024  # of prompts and of replies
ROUNDS, STEPS = 15, 128


@dataclass(frozen=True)
class Case:
    groups: int = 1
    queue: int = 1000  # below zero, that many seats are empty
    blocks: int = CAPACITY.num_blocks
    common_prefix: int = 0


CASES = {
    "1 group": Case(),
    "8 groups": Case(groups=8),
    "64 groups": Case(groups=64),
    "10x queue": Case(queue=10_000),
    "10x cache": Case(blocks=10 * CAPACITY.num_blocks),
    "64 groups, no queue": Case(groups=64, queue=-1024),
    "64 groups, no queue, common prefix": Case(groups=64, queue=-1024, common_prefix=2048),
    "64 groups, short of blocks": Case(groups=64, blocks=10_000),
}


class Trial:
    """Requests arrive as others end, and every cache is full, so that each block that is taken evicts another."""

    def __init__(self, case: Case) -> None:
        capacity = CAPACITY.model_copy(update={"num_blocks": case.blocks})
        workers = [f"worker-{number}" for number in range(case.groups)]
        welcome = Welcome(model=CARD, settings=SharedSettings())
        self._bus = LocalBus(welcome, {name: StandIn(name, capacity) for name in workers})
        self._rng, self._open = random.Random(0), case.groups * capacity.max_batch_size + case.queue
        self._text = self._rng.choices(TOKEN_IDS, k=1 << 18)
        self._prefix = self._text[: case.common_prefix]
        for group in self._bus.scheduler.membership.groups.values():
            self._fill(group.pool)
        for _ in range(
            case.groups * capacity.max_batch_size
        ):  # as if met in mid-reply, so that they end at an even rate
            self._submit(self._rng.randint(1, self._rng.randint(*LENGTHS)))
        self.run(40 * case.groups)

    def run(self, steps: int) -> float:
        """The scheduler's seconds for each 256 rows."""
        bus = self._bus
        bus.seconds, bus.rows = 0, 0
        for _ in range(steps):
            while len(bus.scheduler.sequences) < self._open:
                self._submit(self._rng.randint(*LENGTHS))
            bus.turn()
        return bus.seconds / bus.rows * CAPACITY.max_batch_size

    def _fill(self, pool: BlockPool) -> None:
        for _ in range(pool.num_blocks):
            pool.store(self._rng.randbytes(20))

    def _submit(self, reply: int) -> None:
        start = self._rng.randrange(len(self._text) - LENGTHS[1])
        prompt = self._prefix + self._text[start : start + self._rng.randint(*LENGTHS)]
        self._bus.submit(prompt, SamplingParams(max_tokens=reply))


def main(*names: str) -> None:
    configure_logging("scheduler", ProcessSettings(log_level="error"))
    gc.freeze()  # as the shell does
    print("| case | median, ms | fastest and slowest round |\n|---|---|---|")
    for name in names or CASES:
        trial = Trial(CASES[name])
        rounds = [1000 * trial.run(STEPS) for _ in range(ROUNDS)]
        print(f"| {name} | {statistics.median(rounds):.2f} | {min(rounds):.2f}, {max(rounds):.2f} |", flush=True)
        del trial
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
