"""The scheduler's CPU time for a step of 256 sequences, and how it grows with groups, queue and cache.

python -m benchmarks.scheduler [CASE ...]

The last columns are what --record adds: CPU time, with that of the thread which writes, and bytes.
"""

import gc
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fake_worker import CAPACITY, TOKEN_IDS, FakeWorker
from benchmarks.local_bus import LocalBus
from benchmarks.table import print_header, print_row
from tokenbus_common.logs import configure_logging
from tokenbus_common.protocol.control import HUB, MemberInfo, Welcome
from tokenbus_common.protocol.kv_transfer import BLOCK_HASH_BYTES
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.settings import ProcessSettings, SharedSettings
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.record.recorder import Recorder

MODEL_INFO = ModelInfo(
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
WELCOME = Welcome(model=MODEL_INFO, settings=SharedSettings())
MAX_RECORD_BYTES = 1 << 30
MIN_LENGTH = 100  # Of a prompt, and of a reply.
MAX_LENGTH = 1024
NUM_CORPUS_TOKENS = 1 << 18
NUM_ROUNDS = 15
NUM_STEPS_PER_ROUND = 128
NUM_WARMUP_STEPS_PER_GROUP = 40


@dataclass(frozen=True)
class Case:
    num_groups: int = 1
    num_waiting: int = 1000  # A negative number leaves that many slots free.
    num_blocks: int = CAPACITY.num_blocks
    num_prefix_tokens: int = 0  # That all prompts share.


CASES = {
    "1 group": Case(),
    "8 groups": Case(num_groups=8),
    "64 groups": Case(num_groups=64),
    "10x queue": Case(num_waiting=10_000),
    "10x cache": Case(num_blocks=10 * CAPACITY.num_blocks),
    "64 groups, no queue": Case(num_groups=64, num_waiting=-1024),
    "64 groups, no queue, common prefix": Case(num_groups=64, num_waiting=-1024, num_prefix_tokens=2048),
    "64 groups, short of blocks": Case(num_groups=64, num_blocks=10_000),
}


class Trial:
    """Requests arrive as others end, and every cache is full, so each block that is allocated evicts another."""

    def __init__(self, case: Case) -> None:
        capacity = CAPACITY.model_copy(update={"num_blocks": case.num_blocks})
        names = [f"worker-{number}" for number in range(case.num_groups)]
        self._bus = LocalBus(WELCOME, {name: FakeWorker(name, capacity) for name in names})
        self._rng = random.Random(0)
        self._corpus = self._rng.choices(TOKEN_IDS, k=NUM_CORPUS_TOKENS)
        self._prefix = self._corpus[: case.num_prefix_tokens]
        num_slots = case.num_groups * capacity.max_batch_size
        self._num_open = num_slots + case.num_waiting

        for group in self._bus.scheduler.membership.groups.values():
            self._fill_cache(group.pool)
        # The first requests get only a part of a reply, so that they end at an even rate.
        for _ in range(num_slots):
            self._submit(max_tokens=self._rng.randint(1, self._random_length()))
        self.run(NUM_WARMUP_STEPS_PER_GROUP * case.num_groups)

    def run(self, num_steps: int) -> float:
        """Returns the scheduler's CPU seconds for each 256 rows."""
        bus = self._bus
        bus.cpu_seconds = 0
        bus.num_rows = 0
        for _ in range(num_steps):
            while len(bus.scheduler.sequences) < self._num_open:
                self._submit(max_tokens=self._random_length())
            bus.deliver_next()
        return bus.cpu_seconds / bus.num_rows * CAPACITY.max_batch_size

    def run_recorded(self, num_steps: int) -> tuple[float, float]:
        """Returns the recorder's CPU time as a share of the scheduler's, and the record's bytes for each 256 rows."""
        bus = self._bus
        with tempfile.TemporaryDirectory() as folder:
            own_info = MemberInfo(role="scheduler", id=HUB, host="", pid=0)
            recorder = Recorder(Path(folder), MAX_RECORD_BYTES, WELCOME, own_info)
            bus.observer = recorder
            other_threads_start = time.process_time() - time.thread_time()
            self.run(num_steps)
            recorder.close()
            writer_seconds = time.process_time() - time.thread_time() - other_threads_start
            num_bytes = recorder.path.stat().st_size
        share = (bus.observer_cpu_seconds + writer_seconds) / bus.cpu_seconds
        return share, num_bytes / bus.num_rows * CAPACITY.max_batch_size

    def _fill_cache(self, pool: BlockPool) -> None:
        for _ in range(pool.num_blocks):
            pool.store(self._rng.randbytes(BLOCK_HASH_BYTES))

    def _random_length(self) -> int:
        return self._rng.randint(MIN_LENGTH, MAX_LENGTH)

    def _submit(self, max_tokens: int) -> None:
        start = self._rng.randrange(NUM_CORPUS_TOKENS - MAX_LENGTH)
        prompt = self._prefix + self._corpus[start : start + self._random_length()]
        self._bus.submit(prompt, SamplingParams(max_tokens=max_tokens))


def main(*names: str) -> None:
    configure_logging("scheduler", ProcessSettings(log_level="error"))
    gc.freeze()  # As the scheduler's process does.
    print_header("case", "median, ms", "fastest and slowest round", "--record, %", "--record, KiB")
    for name in names or CASES:
        trial = Trial(CASES[name])
        rounds_ms = [1000 * trial.run(NUM_STEPS_PER_ROUND) for _ in range(NUM_ROUNDS)]
        times = [f"{statistics.median(rounds_ms):.2f}", f"{min(rounds_ms):.2f}, {max(rounds_ms):.2f}"]
        share, num_bytes = trial.run_recorded(NUM_ROUNDS * NUM_STEPS_PER_ROUND)
        print_row(name, *times, f"{100 * share:.1f}", f"{num_bytes / 1024:.1f}")
        del trial
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
