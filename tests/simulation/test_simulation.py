import pytest

from tests.simulation.world import simulate
from tokenbus_detokenizer.text import Text
from tokenbus_gateway.table import RequestTable
from tokenbus_scheduler.blocks import BlockPool
from tokenbus_scheduler.sequence import Sequence


def test_every_request_ends_once_with_the_right_text_and_nothing_leaks():
    seen = simulate(range(200))
    faults = {"gateway", "tokenizer", "scheduler", "worker", "detokenizer"}
    assert set(seen) == faults | {"stop", "length", "cancelled", "internal"}


def replay_nothing(self, spelling, sampling, delivered, original=Text.__init__):
    original(self, spelling, sampling, [])


def keys_without_a_chain(self, tokens):
    return [bytes(self.tokens[start : start + 16]) for start in range(0, tokens - 15, 16)]


def leak_the_last_block(self, table, original=BlockPool.release):
    original(self, table[:-1] if len(table) > 6 else table)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (Text, "__init__", replay_nothing),
        (Sequence, "keys", keys_without_a_chain),
        (Sequence, "suspect", False),
        (BlockPool, "release", leak_the_last_block),
        (RequestTable, "_retry", lambda self, request: None),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=r"seed \d+ fails"):
        simulate(range(1000))
