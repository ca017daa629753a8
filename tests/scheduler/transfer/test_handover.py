"""Drains, and prefill and decode on separate groups."""

import pytest

from tests.model_info import with_adapters
from tests.scheduler.driver import RECOVERY_TIMEOUT
from tests.scheduler.transfer.fleet import PROMPT, Fleet
from tokenbus_common.protocol.control import Evict, MemberLeft
from tokenbus_common.protocol.images import ImageEncoded, PromptImage
from tokenbus_common.protocol.kv_transfer import Drained, Draining
from tokenbus_common.protocol.scheduling import Failed
from tokenbus_common.protocol.steps import AdapterLoaded, LoadAdapter


def answer_all_fetches(fleet, name):
    fleet.deliver()
    while fleet.fetches[name]:
        fleet.answer_fetch(name)


def test_a_stream_goes_on_during_the_long_copy_and_the_group_leaves_after_the_short_one():
    fleet = Fleet().join("a")
    fleet.submit(PROMPT, max_tokens=100)
    fleet.run("a", num_steps=5)
    fleet.join("b").send("a", Draining())
    fleet.run("a", num_steps=20)
    assert len(fleet.group("a").running) == 1
    assert len(fleet.answer_fetch("b").blocks["full"]) == 10
    fleet.run("a")
    assert (fleet.take(Drained), fleet.admitted["b"]) == ([], [])
    assert len(fleet.answer_fetch("b").blocks["full"]) == 1
    assert fleet.take(Drained, "a")
    assert fleet.admitted["b"] == [176]
    assert fleet.counted()["num_tokens"] < 16


def test_a_draining_group_takes_nothing_new_and_keeps_decoding_until_there_is_room():
    fleet = Fleet().join("a")
    fleet.submit([1], max_tokens=100)
    fleet.run("a", num_steps=2)
    fleet.join("b", max_batch_size=1).submit([2], max_tokens=3)
    fleet.deliver()
    fleet.send("a", Draining())
    fleet.submit([3], max_tokens=1)
    fleet.run("a", num_steps=5)
    assert (fleet.admitted["a"], len(fleet.group("a").running)) == ([0], 1)
    fleet.run("b")
    fleet.run("a")
    assert fleet.take(Drained, "a")
    assert not fleet.scheduler.sequences


def test_the_only_group_leaves_at_once():
    fleet = Fleet().join("a")
    fleet.submit(PROMPT, max_tokens=100)
    fleet.run("a", num_steps=5)
    fleet.send("a", Draining())
    fleet.run("a", num_steps=2)
    assert fleet.take(Drained, "a")
    assert len(fleet.scheduler.sequences) == 1


@pytest.mark.parametrize("adapter", [None, with_adapters(a="a").model.adapters[0]], ids=["base model", "adapter"])
def test_an_image_that_only_a_draining_group_could_encode_waits_and_holds_no_other_up(adapter):
    fleet = Fleet().join("vision", num_image_tokens=100).join("text")
    fleet.send("vision", Draining())
    fleet.submit(PROMPT, adapter=adapter, images=[PromptImage(digest="x", start=1, end=11, num_tokens=10)])
    fleet.submit([1])
    fleet.deliver()
    assert fleet.take(Failed) == []
    assert fleet.admitted["text"] == [0]
    fleet.now += RECOVERY_TIMEOUT + 1
    assert [(failed.attempt, failed.code) for failed in fleet.take(Failed)] == [(0, "unavailable")]


def phased_fleet(**options):
    return Fleet(**options).join("decode", phase="decode").join("prefill", phase="prefill")


def test_a_long_prompts_chunks_are_fetched_as_they_are_computed_and_it_moves_after_its_first_token():
    fleet = phased_fleet()
    fleet.submit(PROMPT, max_tokens=50)
    fleet.submit([1] * 20, max_tokens=1)
    fleet.run("prefill", num_steps=1)
    assert len(fleet.answer_fetch("decode").blocks["full"]) == 8
    assert (fleet.admitted["prefill"], fleet.admitted["decode"]) == ([0], [0])
    fleet.run("prefill")
    answer_all_fetches(fleet, "decode")
    fleet.run("decode")
    assert fleet.admitted["decode"] == [0, 160]
    assert fleet.counted() == {"num_peer_blocks": 10, "num_tokens": 1}
    assert (len(fleet.scheduler.sequences), fleet.num_used_blocks()) == (0, 0)


@pytest.mark.parametrize("num_state_slots", [0, 20])
def test_a_sequence_moves_once_its_images_last_block_is_full_so_that_no_other_group_encodes_it(num_state_slots):
    capacity = {"num_image_tokens": 100, "num_state_slots": num_state_slots}
    fleet = Fleet().join("decode", phase="decode", **capacity).join("prefill", phase="prefill", **capacity)
    fleet.submit([*PROMPT, 1, 2], max_tokens=50, images=[PromptImage(digest="x", start=152, end=162, num_tokens=10)])
    fleet.deliver()
    fleet.send("prefill", ImageEncoded(id=0))
    fleet.run("prefill")
    answer_all_fetches(fleet, "decode")
    assert fleet.admitted["decode"] == [176]


def test_either_side_does_both_when_the_other_is_lost():
    for lost, left in (("prefill", "decode"), ("decode", "prefill")):
        fleet = phased_fleet()
        fleet.submit(PROMPT, max_tokens=50)
        fleet.run("prefill", num_steps=1)
        fleet.send(lost, MemberLeft(reason=""))
        fleet.run(left)
        assert (len(fleet.scheduler.sequences), fleet.num_used_blocks()) == (0, 0)


def test_a_sequence_stays_where_its_blocks_cannot_follow():
    fleet = phased_fleet()
    fleet.submit(PROMPT, max_tokens=50)
    fleet.run("prefill", num_steps=1)
    fleet.answer_fetch("decode", missing=range(8), failure="no route")
    fleet.run("prefill")
    assert (len(fleet.scheduler.sequences), fleet.admitted["decode"]) == (0, [])


def test_a_sequence_moves_once_the_other_group_has_its_adapter():
    welcome = with_adapters(poet="digest")
    model = welcome.model.model_copy(update={"max_loras": 1})
    fleet = Fleet(welcome=welcome.model_copy(update={"model": model})).join("a")
    fleet.submit(PROMPT, max_tokens=100, adapter=model.adapters[0])
    assert fleet.take(LoadAdapter, "a")
    fleet.send("a", AdapterLoaded(slot=0))
    fleet.run("a", num_steps=5)
    fleet.join("b").send("a", Draining())
    assert fleet.take(LoadAdapter, "b")
    fleet.run("a", num_steps=5)
    assert fleet.fetches["b"] == []
    fleet.send("b", AdapterLoaded(slot=0))
    answer_all_fetches(fleet, "b")
    assert fleet.admitted["b"] == [160]
    fleet.run("b")
    assert not fleet.scheduler.sequences


def test_prefill_and_decode_groups_of_unlike_sizes_are_refused():
    fleet = Fleet().join("decode", phase="decode")
    fleet.register_rank("prefill", phase="prefill", world_size=2)
    (evict,) = fleet.take(Evict)
    assert evict.final
    assert evict.reason == "a prefill group needs as many ranks as a decode group, which has 1"


def test_short_requests_do_not_take_the_room_for_which_a_draining_sequence_waits():
    fleet = Fleet().join("a")
    fleet.submit(PROMPT, max_tokens=60)
    fleet.run("a", num_steps=5)
    fleet.join("b", num_blocks=16).submit([1] * 100, max_tokens=5)
    fleet.deliver()
    fleet.send("a", Draining())
    fleet.submit([2] * 40, max_tokens=50)
    fleet.run("b", num_steps=3)
    assert fleet.admitted["b"] == [0]
    fleet.run("b", num_steps=5)
    assert len(fleet.fetches["b"]) == 1
