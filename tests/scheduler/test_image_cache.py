"""Which images a group's workers are told to encode and to drop."""

from types import SimpleNamespace

from tokenbus_common.protocol.images import ImageEncoded, PromptImage
from tokenbus_scheduler.image_cache import MAX_UNUSED_IMAGES, ImageCache


class Sequence:
    def __init__(self, *digests, gateway="gateway", tenant=b"tenant"):
        self.images = [
            PromptImage(digest=digest, start=10 * index, end=10 * index + 10, num_tokens=10)
            for index, digest in enumerate(digests)
        ]
        self.root_hash = tenant
        self.route = SimpleNamespace(gateway=gateway)


def encode_all(cache, ranks=("rank",)):
    """Returns the orders, as (digest, gateway)."""
    update = cache.take_update()
    orders = update.new_images if update else []
    for order in orders:
        for rank in ranks:
            cache.on_encoded(rank, ImageEncoded(id=order.id))
    return [(order.digest, order.gateway) for order in orders]


def test_only_images_past_the_hit_are_ordered_two_at_a_time_and_need_every_rank():
    cache = ImageCache(max_tokens=100, rank_ids=["a", "b"])
    sequence = Sequence(*"wxyz")
    assert not cache.acquire(sequence, num_computed_tokens=16)
    assert [digest for digest, _ in encode_all(cache, "ab")] == ["x", "y"]
    assert not cache.acquire(sequence, 16)
    (order,) = cache.take_update().new_images
    for rank, is_ready in (("a", False), ("b", True)):
        cache.on_encoded(rank, ImageEncoded(id=order.id))
        assert cache.acquire(sequence, 16) == is_ready


def test_an_image_is_shared_within_a_tenant_and_ordered_anew_when_its_requester_leaves():
    cache = ImageCache(100, ["rank"])
    first, second, stranger = Sequence("x"), Sequence("x", gateway="other"), Sequence("x", tenant=b"stranger")
    for sequence in (first, second, stranger):
        cache.acquire(sequence, 0)
    stale, strangers = cache.take_update().new_images
    cache.release(first)
    cache.on_encoded("rank", ImageEncoded(id=stale.id))
    cache.on_encoded("rank", ImageEncoded(id=strangers.id))
    assert not cache.acquire(second, 0)
    assert encode_all(cache) == [("x", "other")]
    assert cache.acquire(second, 0)


def test_a_sequence_waits_for_room_without_holding_any():
    cache = ImageCache(max_tokens=30, rank_ids=["rank"])
    first, second = Sequence("a", "b"), Sequence("c", "d")
    for sequence in (first, second):
        cache.acquire(sequence, 0)
    assert len(encode_all(cache)) == 2
    cache.release(first)
    cache.acquire(second, 0)
    update = cache.take_update()
    assert (len(update.dropped_ids), len(update.new_images)) == (1, 2)


def test_few_unused_images_are_kept_and_a_failure_names_its_requester():
    cache = ImageCache(max_tokens=10_000, rank_ids=["rank"])
    for number in range(MAX_UNUSED_IMAGES + 1):
        cache.acquire(sequence := Sequence(str(number)), 0)
        encode_all(cache)
        cache.release(sequence)
    assert cache.take_update().dropped_ids == [0]
    cache.acquire(sequence := Sequence("bad"), 0)
    (order,) = cache.take_update().new_images
    assert cache.on_encoded("rank", ImageEncoded(id=order.id, failure="why")) is sequence
