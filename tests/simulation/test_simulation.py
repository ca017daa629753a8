"""The simulation finds nothing in the real code, and finds each planted bug by the harm that the bug does."""

import pytest

from tests.simulation.violations import Fault, ViolationError
from tests.simulation.world import simulate
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_detokenizer.core import Detokenizer
from tokenbus_gateway.upstream import Upstream
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.kv_cache.state_cache import StateCache
from tokenbus_scheduler.kv_cache.window_cache import WindowCache
from tokenbus_scheduler.planner.batch_builder import BatchBuilder
from tokenbus_scheduler.sequence import Sequence
from tokenbus_worker.multi_step import MultiStep

# By the name of what is replaced, a seed that is tried first. It only saves time, so it may go stale.
FINDING_SEEDS = {
    "receive": [45],
    "is_isolated": [151],
    "admit": [24],
    "slide": [297],
    "_choose_victim": [51],
    "_running_in_order": [79],
}
SEED_NOTE = r"seed \d+ fails: python -m tests.simulation.world \d+ \d+"


def test_every_request_ends_once_with_the_right_text_and_nothing_leaks():
    coverage = simulate(range(170))
    failures = {f"lost a {role}" for role in ("gateway", "tokenizer", "scheduler", "worker", "detokenizer")}
    features = {"accepted a draft", "swapped in", "resumed from a snapshot", "reset the cache", "preempted by priority"}
    features |= {"went on in a multi-step", "cut a multi-step short", "resumed from a window", "swapped a window in"}
    outcomes = {"stop", "length", "cancelled", "internal"}
    assert set(coverage) == failures | features | outcomes


def replay_no_tokens(self, sender, message, now, receive=Detokenizer.receive):
    if isinstance(message, StartOutput) and not message.sampling.stop:  # A missed stop string changes the tokens too.
        message = message.model_copy(update={"output_token_ids": []})
    return receive(self, sender, message, now)


def never_send_a_recovery(self, now, tick=Upstream.tick):
    def is_recovery(message):
        return isinstance(message, Encode) and bool(message.request.output)

    return [(receiver, message) for receiver, message in tick(self, now) if not is_recovery(message)]


def hash_blocks_without_a_chain(self, num_tokens, first_block=0):
    blocks = range(first_block, num_tokens // BLOCK_SIZE)
    return [self.root_hash + bytes(self.token_ids[block * BLOCK_SIZE :][:BLOCK_SIZE]) for block in blocks]


def leak_the_last_block(self, block_table, release=BlockPool.release):
    is_long = len(block_table) > 6  # A pool that leaked more often would run dry, and the run would never end.
    release(self, block_table[:-1] if is_long else block_table)


def swap_out_without_a_copy(self, block, block_hash):
    if self.host.num_free:
        self.host.store(block_hash)


def resume_from_an_earlier_snapshot(self, sequence, hits, num_cached_blocks, admit=StateCache.admit):
    earlier_hits = self.resumable_prefix(hits[:-1], self.pool.__contains__)
    admit(self, sequence, earlier_hits or hits, num_cached_blocks)


def slide_by_uncertain_tokens(self, sequence, slide=WindowCache.slide):
    known_tokens = sequence.token_ids
    sequence.token_ids = [0] * (sequence.num_computed_tokens + 1)
    slide(self, sequence)
    sequence.token_ids = known_tokens


def preempt_the_youngest(self):
    return next(reversed(self._running.values()))


def schedule_without_priorities(self):
    return sorted(self._running.values(), key=lambda sequence: sequence.num_unscheduled_tokens > 1)


def go_on_without_lookahead(self, advance=MultiStep.advance):
    return advance(self) or min(self._later_step.num_lookahead_tokens.values()) < 0


@pytest.mark.parametrize(
    ("owner", "name", "bug", "fault", "detail"),
    [
        (Detokenizer, "receive", replay_no_tokens, Fault.WRONG_TEXT, ""),
        (Upstream, "tick", never_send_a_recovery, Fault.NEVER_ENDS, ""),
        (Sequence, "block_hashes", hash_blocks_without_a_chain, Fault.WRONG_TOKENS, ""),
        # Without isolation, an innocent request shares all the crashes of the poisoned one.
        (Sequence, "is_isolated", False, Fault.WRONG_END, "internal in place of"),
        (BlockPool, "release", leak_the_last_block, Fault.LEAKED_BLOCKS, "on the device"),
        (TieredBlockPool, "_swap_out", swap_out_without_a_copy, Fault.UNWRITTEN_MEMORY, "a host block"),
        (StateCache, "admit", resume_from_an_earlier_snapshot, Fault.WRONG_TOKENS, ""),
        (WindowCache, "slide", slide_by_uncertain_tokens, Fault.WRONG_WINDOW, ""),
        (BatchBuilder, "_choose_victim", preempt_the_youngest, Fault.WRONG_VICTIM, ""),
        # A victim that is older than the sequence which preempts it is in the step already.
        (BatchBuilder, "_running_in_order", schedule_without_priorities, Fault.INVALID_STEP, "does not hold"),
        (MultiStep, "advance", go_on_without_lookahead, Fault.INVALID_STEP, "past its lookahead"),
    ],
)
def test_a_planted_bug_is_found_for_its_own_reason(monkeypatch, owner, name, bug, fault, detail):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(ViolationError, match=SEED_NOTE) as found:
        simulate([*FINDING_SEEDS.get(name, []), *range(1000)])
    assert found.value.fault is fault
    assert detail in str(found.value)


def test_a_planted_bug_with_a_stale_signature_is_no_finding(monkeypatch):
    monkeypatch.setattr(Sequence, "block_hashes", lambda self: [])
    with pytest.raises(TypeError, match=SEED_NOTE):
        simulate(range(10))
