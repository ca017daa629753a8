"""With KV transfer too, the simulation finds nothing in the real code, and finds each planted bug by its harm."""

import pytest

from tests.simulation.transfer_world import TransferWorld
from tests.simulation.violations import Fault, ViolationError
from tests.simulation.world import simulate
from tokenbus_scheduler.kv_cache import cache_sync
from tokenbus_scheduler.kv_cache.cache_sync import CacheSync
from tokenbus_scheduler.transfer import links
from tokenbus_scheduler.transfer.block_copy import BlockCopy
from tokenbus_scheduler.transfer.fetcher import Fetcher
from tokenbus_worker.kv_transfer.mirror import CacheMirror


def test_no_copy_changes_a_token_loses_a_request_or_leaks_a_block():
    coverage = simulate(range(150), TransferWorld)
    fetches = {
        f"fetched a {kind} block from {source}" for kind in ("full", "window", "state") for source in ("a peer", "disk")
    }
    faults = {"damaged a copy", "delayed a copy", "cancelled a fetch", "lost a peer in mid-copy"}
    faults |= {"killed a copy's source", "killed a copy's target"}
    features = {
        "joined with a cache",
        "opened a disk late",
        "drained",
        "handed over from prefill",
        "handed over from a drain",
    }
    assert set(coverage) >= fetches | faults | features


def trust_the_first_rank(self, rank_id, done, add_answer=BlockCopy.add_answer):
    add_answer(self, rank_id, done)
    self.pending_ranks.clear()


def ignore_missing_blocks(self, rank_id, done, add_answer=BlockCopy.add_answer):
    add_answer(self, rank_id, done.model_copy(update={"missing": {}}))


def keep_the_sources_blocks(self):
    for pool, blocks in self._held.items():
        if pool is not self.source.pool or self.source is self.target:
            pool.release(blocks)


def cancel_in_silence(self, fetch_id):
    self._fetches.pop(fetch_id, None)


def keep_the_hashes_of_unfinished_steps(self):
    while self._unfinished:
        self.finish_step()
    self.num_finished_steps = 0


def count_a_block_on_arrival(self, entry, add=CacheMirror.add):
    entry.is_written = True
    return add(self, entry)


def restore_the_first_ranks_blocks(pool, hashes_by_rank):
    pool.restore(hashes_by_rank[0])


def lend_to_any_format(source, target):
    return True


HARMS_OF_WRONG_KV = {Fault.WRONG_TOKENS, Fault.WRONG_WINDOW, Fault.UNWRITTEN_MEMORY}


# The seed is tried first. It only saves time, so it may go stale.
@pytest.mark.parametrize(
    ("owner", "name", "bug", "faults", "seed"),
    [
        (BlockCopy, "add_answer", trust_the_first_rank, HARMS_OF_WRONG_KV, 4),
        (BlockCopy, "add_answer", ignore_missing_blocks, HARMS_OF_WRONG_KV, 3),
        (BlockCopy, "release", keep_the_sources_blocks, {Fault.LEAKED_BLOCKS, Fault.NEVER_ENDS}, 0),
        (CacheSync, "cancel_fetch", cancel_in_silence, HARMS_OF_WRONG_KV, 1446),
        (Fetcher, "cancel_overdue", lambda self, now: None, {Fault.NEVER_ENDS}, 5),
        (CacheMirror, "abandon_steps", keep_the_hashes_of_unfinished_steps, HARMS_OF_WRONG_KV, 26),
        (CacheMirror, "add", count_a_block_on_arrival, HARMS_OF_WRONG_KV, 0),
        (cache_sync, "_restore_pool", restore_the_first_ranks_blocks, {Fault.WRONG_MIRROR, *HARMS_OF_WRONG_KV}, 0),
        (links, "can_lend", lend_to_any_format, {Fault.WRONG_FORMAT}, 8),
    ],
)
def test_a_planted_bug_is_found_for_its_own_reason(monkeypatch, owner, name, bug, faults, seed):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(ViolationError) as found:
        simulate([seed, *range(3000)], TransferWorld)
    assert found.value.fault in faults
