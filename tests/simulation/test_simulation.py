import pytest

from tests.simulation.world import simulate
from tokenbus_detokenizer.incremental_decoder import IncrementalDecoder
from tokenbus_gateway.core import RequestTable
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.kv_cache.state_cache import StateCache
from tokenbus_scheduler.sequence import Sequence


def test_every_request_ends_once_with_the_right_text_and_nothing_leaks():
    seen = simulate(range(170))
    faults = {"gateway", "tokenizer", "scheduler", "worker", "detokenizer"}
    features = {"accepted", "swapped in", "resumed", "reset"}
    assert set(seen) == faults | features | {"stop", "length", "cancelled", "internal"}


def replay_nothing(self, spelling, sampling, delivered, original=IncrementalDecoder.__init__):
    original(self, spelling, sampling, [])


def keys_without_a_chain(self, tokens):
    return [bytes(self.tokens[start : start + 16]) for start in range(0, tokens - 15, 16)]


def leak_the_last_block(self, table, original=BlockPool.release):
    original(self, table[:-1] if len(table) > 6 else table)


def forget_to_swap_out(self, block, key):
    if self.host.free:
        self.host.store(key)


def resume_from_an_earlier_snapshot(self, sequence, hits, cached, original=StateCache.admit):
    original(self, sequence, self.resumable(hits[:-1]) or hits, cached)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (IncrementalDecoder, "__init__", replay_nothing),
        (Sequence, "keys", keys_without_a_chain),
        (Sequence, "is_isolated", False),
        (BlockPool, "release", leak_the_last_block),
        (TieredBlockPool, "_swap_out", forget_to_swap_out),
        (StateCache, "admit", resume_from_an_earlier_snapshot),
        (RequestTable, "_retry", lambda self, request: None),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=r"seed \d+ fails"):
        simulate(range(1000))
