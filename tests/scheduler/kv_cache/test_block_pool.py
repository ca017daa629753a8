import itertools
import random
from collections import Counter

import pytest

from tokenbus_scheduler.kv_cache.block_pool import BlockPool


@pytest.mark.parametrize("seed", range(5))
def test_invariants_hold_over_a_long_random_run(seed):
    rng, pool = random.Random(seed), BlockPool(24)
    tables, contents = [], {}  # what is held, and what each block was last filled with
    for _ in range(5000):
        if tables and rng.random() < 0.5:
            pool.release(tables.pop(rng.randrange(len(tables))))
        else:
            word = bytes(rng.choices(b"ab", k=rng.randint(1, 7)))
            keys = [word[: end + 1] for end in range(len(word))]
            hits, free = list(itertools.takewhile(pool.__contains__, keys)), pool.free
            if (cost := len(keys) - sum(map(pool.holds, hits))) > free:
                continue
            table = [pool.acquire_cached(key) for key in hits]
            assert [contents[block] for block in table] == hits
            for key in keys[len(hits) :]:
                block = pool.allocate()
                assert all(block not in other for other in [*tables, table])
                table.append(block)
                contents[block] = key
                if rng.random() < 0.8:
                    pool.set_hash(block, key)
            tables.append(table)
            assert pool.free == free - cost
        held = Counter(block for table in tables for block in table)
        findable = [key for key in set(contents.values()) if key in pool]
        usage = pool.usage()
        assert (usage.used, usage.cached, usage.total) == (
            len(held),
            len(findable) - sum(map(pool.holds, findable)),
            24,
        )


def test_empty_blocks_go_first_and_then_the_tails_of_the_oldest_prefixes():
    pool = BlockPool(5)
    old, new, unnamed = [pool.allocate(), pool.allocate()], [pool.allocate(), pool.allocate()], [pool.allocate()]
    for block in old + new:
        pool.set_hash(block, bytes([block]))
    for table in (old, new, unnamed):
        pool.release(table)
    assert [pool.allocate() for _ in range(5)] == [*unnamed, *reversed(old), *reversed(new)]
