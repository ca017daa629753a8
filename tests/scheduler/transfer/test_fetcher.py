"""When a group fetches a prefix, and what a fetch that goes wrong costs."""

import pytest

from tests.scheduler.transfer.fleet import PROMPT, Fleet
from tokenbus_common.protocol.control import MemberLeft
from tokenbus_common.protocol.operator import ResetCache


def borrowing_fleet(num_requests=1, **second_worker):
    """The first worker has the prompt and no free slot, so the prompt's next requests go to the second."""
    fleet = Fleet().join("a", max_batch_size=1)
    fleet.submit(PROMPT, max_tokens=1)
    fleet.run("a")
    fleet.submit([1], max_tokens=100)
    fleet.deliver()
    fleet.join("b", **second_worker)
    for _ in range(num_requests):
        fleet.submit(PROMPT, max_tokens=1)
    fleet.deliver()
    return fleet


def test_requests_with_one_prefix_wait_for_one_fetch_and_hold_no_other_up():
    fleet = borrowing_fleet(num_requests=3)
    fleet.submit([2, 3], max_tokens=1)
    fleet.run("b")
    assert fleet.admitted["b"] == [0]
    fetch = fleet.answer_fetch("b")
    assert (fetch.peers, len(fetch.blocks["full"]), fleet.fetches["b"]) == (["at-a"], 10, [])
    assert fleet.admitted["b"] == [0, 160, 160, 160]
    assert fleet.counted() == {"num_peer_blocks": 10}


def test_a_missing_block_shortens_the_hit():
    fleet = borrowing_fleet()
    fleet.answer_fetch("b", missing=[4])
    assert fleet.admitted["b"] == [64]
    assert fleet.counted() == {"num_peer_blocks": 4, "num_missed_blocks": 6}


@pytest.mark.parametrize("fault", ["late", "source lost", "reset"])
def test_a_fetch_that_is_given_up_is_cancelled_and_its_sequence_computes(fault):
    fleet = borrowing_fleet()
    if fault == "late":
        fleet.now += 60
        fleet.deliver()
        assert fleet.cancelled_ids == []  # The source's steps ahead of the copy have not finished.
        fleet.run("a", num_steps=2, seconds_per_step=0)
        fleet.now += 60
    else:
        fleet.send("a", MemberLeft(reason="") if fault == "source lost" else ResetCache())
    fleet.deliver()
    assert fleet.cancelled_ids == [0]
    assert fleet.admitted["b"][0] == 0
    fleet.answer_fetch("b")  # An answer that crosses the cancel changes nothing.
    assert fleet.counted()["num_missed_blocks"] == 10
    for name in fleet.scheduler.membership.groups:
        fleet.run(name)
    assert fleet.num_used_blocks() == 0


def test_no_block_is_asked_of_another_format():
    fleet = borrowing_fleet(kv_format="other")
    assert (fleet.fetches["b"], fleet.admitted["b"]) == ([], [0])


@pytest.mark.parametrize(("answer", "fetches_again"), [({}, True), ({"seconds": 50}, False), ({"failure": "x"}, False)])
def test_a_link_that_was_slow_or_failed_is_avoided_for_a_while(answer, fetches_again):
    fleet = borrowing_fleet()
    fleet.answer_fetch("b", **answer)

    def is_fetched():
        fleet.run("b")
        fleet.group("b").cache.reset_hashes()
        fleet.submit(PROMPT, max_tokens=1)
        fleet.deliver()
        return bool(fleet.fetches["b"] and fleet.answer_fetch("b"))

    assert is_fetched() == fetches_again
    fleet.now += 200
    assert is_fetched()


def test_an_evicted_prefix_comes_from_disk_and_a_damaged_block_is_written_again():
    fleet = Fleet().join("a", num_blocks=12, num_disk_blocks=100)
    for prompt in (PROMPT, [1] * 180):
        fleet.submit(prompt, max_tokens=1)
        fleet.run("a")
    fleet.submit(PROMPT, max_tokens=1)
    fetch = fleet.answer_fetch("a", missing=[7])
    assert fetch.peers == []
    assert fleet.admitted["a"][-1] == 7 * 16
    assert fleet.counted() == {"num_disk_blocks": 7, "num_missed_blocks": 3}
    newest_on_disk = list(fleet.mirrors["a"].inventory().hashes["full"]["disk"].values())[-1]
    assert newest_on_disk == list(fetch.blocks["full"])[7]


def test_tenants_do_not_fetch_each_others_blocks():
    fleet = borrowing_fleet(num_requests=0)
    fleet.submit(PROMPT, max_tokens=1, tenant="other")
    fleet.deliver()
    assert (fleet.fetches["b"], fleet.admitted["b"]) == ([], [0])


def test_a_fetch_takes_no_blocks_from_the_lender_and_counts_its_own_once():
    fleet = borrowing_fleet()
    assert fleet.group("a").pool.usage().used == 1
    assert fleet.group("b").num_available_blocks == 50 - 11


def test_a_link_that_keeps_failing_is_tried_ever_more_seldom():
    fleet = borrowing_fleet()
    links = fleet.scheduler.fetcher.links
    ends = fleet.group("a"), fleet.group("b")
    for now in (0, 1, 20):
        links.record_failure(*ends, now)
    assert [bool(links.bytes_per_second(*ends, now)) for now in (49, 51)] == [False, True]
