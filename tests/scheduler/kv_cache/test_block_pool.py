"""The block allocator's reference counts and its order of eviction."""

import itertools
import random

import pytest

from tokenbus_common.protocol.control import BlockUsage
from tokenbus_scheduler.kv_cache.block_pool import BlockPool

NUM_BLOCKS = 24


class CheckedPool:
    """A pool beside a plain record of what should be in it."""

    def __init__(self, rng):
        self.rng = rng
        self.pool = BlockPool(NUM_BLOCKS)
        self.block_tables = []
        self.contents = {}  # By block, the hash of what was last written to it.

    def blocks_in_use(self):
        return set(itertools.chain(*self.block_tables))

    def release_a_sequence(self):
        self.pool.release(self.block_tables.pop(self.rng.randrange(len(self.block_tables))))

    def admit_a_sequence(self):
        # A letter stands for a block, and a prefix of the word for the block's hash.
        word = bytes(self.rng.choices(b"ab", k=self.rng.randint(1, 7)))
        block_hashes = [word[: end + 1] for end in range(len(word))]
        hits = list(itertools.takewhile(self.pool.__contains__, block_hashes))
        num_needed = len(block_hashes) - sum(map(self.pool.is_in_use, hits))
        num_free_before = self.pool.num_free
        if num_needed > num_free_before:
            return
        block_table = [self.pool.acquire_cached(hit) for hit in hits]
        assert [self.contents[block] for block in block_table] == hits
        self.block_tables.append(block_table)
        for block_hash in block_hashes[len(hits) :]:
            block = self.pool.allocate()
            assert block not in self.blocks_in_use()
            block_table.append(block)
            self.contents[block] = block_hash
            if self.rng.random() < 0.8:
                self.pool.set_hash(block, block_hash)
        assert self.pool.num_free == num_free_before - num_needed

    def expected_usage(self):
        cached = [block_hash for block_hash in set(self.contents.values()) if block_hash in self.pool]
        num_free_cached = len(cached) - sum(map(self.pool.is_in_use, cached))
        return BlockUsage(used=len(self.blocks_in_use()), cached=num_free_cached, total=NUM_BLOCKS)


@pytest.mark.parametrize("seed", range(5))
def test_invariants_hold_over_a_long_random_run(seed):
    rng = random.Random(seed)
    checked = CheckedPool(rng)
    for _ in range(5000):
        if checked.block_tables and rng.random() < 0.5:
            checked.release_a_sequence()
        else:
            checked.admit_a_sequence()
        assert checked.pool.usage() == checked.expected_usage()


def test_empty_blocks_are_allocated_first_and_then_the_tails_of_the_oldest_prefixes():
    pool = BlockPool(5)
    older = [pool.allocate(), pool.allocate()]
    newer = [pool.allocate(), pool.allocate()]
    unhashed = [pool.allocate()]
    for block in older + newer:
        pool.set_hash(block, bytes([block]))
    for block_table in (older, newer, unhashed):
        pool.release(block_table)
    assert [pool.allocate() for _ in range(5)] == [*unhashed, *reversed(older), *reversed(newer)]
