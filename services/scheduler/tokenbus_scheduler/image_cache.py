"""The images that a group's vision encoder has encoded or is encoding. The workers keep its outputs.

A sequence holds the images that its prefill needs, from before its admission until that prefill has been scheduled.
"""

import itertools
from dataclasses import dataclass, field

from tokenbus_common.protocol.images import EncodeImage, ImageEncoded, ImageUpdate, PromptImage
from tokenbus_common.protocol.kv_transfer import BlockHash
from tokenbus_scheduler.sequence import Sequence

MAX_ORDERS_PER_SEQUENCE = 2  # At a time, so that a request with many images does not hold up all others.
MAX_UNUSED_IMAGES = 16  # They are kept for a preempted sequence, and for a hit that ends within an image.

_Key = tuple[BlockHash, str]  # The root hash keeps tenants apart here too.


@dataclass(eq=False)
class _Entry:
    key: _Key
    id: int
    num_tokens: int
    users: dict[Sequence, None] = field(default_factory=dict)
    requester: Sequence | None = None  # While the workers encode it: whose gateway has the bytes.
    pending_ranks: set[str] = field(default_factory=set)
    is_encoded: bool = False


class ImageCache:
    """`max_tokens` is at least the length of any sequence of the group."""

    def __init__(self, max_tokens: int, rank_ids: list[str]) -> None:
        self._max_tokens = max_tokens
        self._rank_ids = rank_ids
        self._entries: dict[_Key, _Entry] = {}  # The least recently used first.
        self._held: dict[Sequence, list[_Entry]] = {}  # In the prompt's order, without the images within a cache hit.
        self._ids = itertools.count()
        self._dropped_ids: list[int] = []
        self._orders: dict[int, EncodeImage] = {}

    @property
    def has_update(self) -> bool:
        return bool(self._orders or self._dropped_ids)

    def holders(self) -> list[Sequence]:
        return list(self._held)

    def requesters(self) -> list[Sequence]:
        """The sequences whose images are being encoded."""
        return list({entry.requester: None for entry in self._entries.values() if entry.requester})

    def acquire(self, sequence: Sequence, num_computed_tokens: int) -> bool:
        """Whether all images that are not wholly within the computed tokens are encoded. If not, they are ordered."""
        images = [image for image in sequence.images if image.end > num_computed_tokens]
        if len(self._held.get(sequence, [])) < len(images) and not self._hold_all(sequence, images):
            return False
        entries = self._held.get(sequence, [])[-len(images) :] if images else []
        num_orders = sum(entry.requester is sequence for entry in set(entries))
        for entry in entries:
            if not entry.is_encoded and not entry.requester and num_orders < MAX_ORDERS_PER_SEQUENCE:
                self._order(entry, sequence)
                num_orders += 1
        return all(entry.is_encoded for entry in entries)

    def ids_of(self, sequence: Sequence) -> list[int]:
        """The ids of the images that an admitted sequence has yet to compute."""
        num_images = sum(image.end > sequence.num_computed_tokens for image in sequence.images)
        return [entry.id for entry in self._held[sequence][-num_images:]] if num_images else []

    def release(self, sequence: Sequence) -> None:
        for entry in dict.fromkeys(self._held.pop(sequence, [])):
            del entry.users[sequence]
            if entry.requester is sequence:  # Its gateway may no longer have the bytes, so another user orders anew.
                self._withdraw(entry)
            if not entry.users and not entry.is_encoded:
                del self._entries[entry.key]
        unused = [entry for entry in self._entries.values() if not entry.users]
        for entry in unused[:-MAX_UNUSED_IMAGES]:
            self._evict(entry)

    def on_encoded(self, rank_id: str, encoded: ImageEncoded) -> Sequence | None:
        """If the encoding has failed, returns the sequence that the caller must fail."""
        entry = next((entry for entry in self._entries.values() if entry.id == encoded.id), None)
        if entry is None:  # It was withdrawn.
            return None
        if encoded.failure:
            return entry.requester
        entry.pending_ranks.remove(rank_id)
        if not entry.pending_ranks:
            entry.is_encoded = True
            entry.requester = None
        return None

    def take_update(self) -> ImageUpdate | None:
        """For a step that is being sent."""
        if not self.has_update:
            return None
        update = ImageUpdate(dropped_ids=self._dropped_ids, new_images=list(self._orders.values()))
        self._dropped_ids = []
        self._orders = {}
        return update

    def _hold_all(self, sequence: Sequence, images: list[PromptImage]) -> bool:
        """Hold all the images or none, so that no two sequences wait for each other's room."""
        self.release(sequence)
        sizes = {(sequence.root_hash, image.digest): image.num_tokens for image in images}
        others = [entry for entry in self._entries.values() if entry.key not in sizes]
        num_free_tokens = self._max_tokens - sum(sizes.values()) - sum(entry.num_tokens for entry in others)
        unused = [entry for entry in others if not entry.users]
        if num_free_tokens + sum(entry.num_tokens for entry in unused) < 0:
            return False
        while num_free_tokens < 0:
            num_free_tokens += unused[0].num_tokens
            self._evict(unused.pop(0))
        for key, num_tokens in sizes.items():
            entry = self._entries.pop(key, None) or _Entry(key, next(self._ids), num_tokens)
            entry.users[sequence] = None
            self._entries[key] = entry
        self._held[sequence] = [self._entries[sequence.root_hash, image.digest] for image in images]
        return True

    def _order(self, entry: _Entry, sequence: Sequence) -> None:
        _, digest = entry.key
        entry.requester = sequence
        entry.pending_ranks = set(self._rank_ids)
        gateway = sequence.route.gateway
        self._orders[entry.id] = EncodeImage(id=entry.id, digest=digest, num_tokens=entry.num_tokens, gateway=gateway)

    def _withdraw(self, entry: _Entry) -> None:
        """The new id keeps a late answer to the old order from counting."""
        if not self._orders.pop(entry.id, None):
            self._dropped_ids.append(entry.id)
        entry.id = next(self._ids)
        entry.requester = None

    def _evict(self, entry: _Entry) -> None:
        del self._entries[entry.key]
        self._dropped_ids.append(entry.id)
