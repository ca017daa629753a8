"""One bus as the gateway sees it: its model, its members, and the messages that wait to go out on it."""

import random
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, PIPELINE_ROLES, AdaptersChanged, ClusterStatus, Ready, Role, Welcome
from tokenbus_common.protocol.images import GetImage, ImageBytes
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_common.settings import BusSettings

if TYPE_CHECKING:
    from tokenbus_gateway.request import Request


class UpstreamListener(Protocol):
    def on_attempt_message(self, upstream: "Upstream", message: Message, now: float) -> None: ...

    def on_upstream_change(self, upstream: "Upstream", lost_ids: set[str]) -> None:
        """The model or the members have changed."""

    def image_bytes(self, digest: str) -> bytes | None: ...


class Upstream(Core):
    """The core of one service loop."""

    def __init__(self, bus: BusSettings, listener: UpstreamListener, now: float) -> None:
        self.bus = bus
        self.wake: Callable[[], None] = lambda: None  # asks the service loop for a tick
        self.id = ""  # the gateway's member id on this bus
        self.model: ModelInfo | None = None
        self.cluster = ClusterStatus(members=[])
        self.missing = PIPELINE_ROLES  # the roles that have no ready member
        self.missing_since = now
        self.requests: dict[Request, None] = {}  # an ordered set: those whose latest attempt was on this bus
        self._listener = listener
        self._outbox: Outbox = []
        self._num_attempts: Counter[str] = Counter()  # by the member id of a tokenizer or detokenizer

    @property
    def is_serving(self) -> bool:
        return not self.missing and not self.cluster.draining

    @property
    def numerics_ids(self) -> set[str]:
        return {member.numerics_id for member in self.cluster.members if member.numerics_id}

    @property
    def max_cache_tokens(self) -> int:
        """The size of the largest worker group's KV cache."""
        return BLOCK_SIZE * max((member.blocks.total for member in self.cluster.members if member.blocks), default=0)

    def send(self, receiver: str, message: Message) -> None:
        self._outbox.append((receiver, message))
        self.wake()

    def assign_least_loaded(self, role: Role, rng: random.Random) -> str:
        """The id of a member, which counts as having one more attempt until `release`."""
        member_ids = [member.id for member in self.cluster.members if member.role == role]
        rng.shuffle(member_ids)  # Idle gateways would otherwise all pick the same member.
        member_id = min(member_ids, key=self._num_attempts.__getitem__)
        self._num_attempts[member_id] += 1
        return member_id

    def release(self, member_id: str) -> None:
        self._num_attempts[member_id] -= 1

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case ClusterStatus():
                self._on_cluster_status(message, now)
            case Welcome():
                self.id = message.member_id
                self._set_model(message.model)
                return [(HUB, Ready())]
            case AdaptersChanged() if self.model:
                self._set_model(self.model.model_copy(update={"adapters": message.adapters}))
            case GetImage():
                return [(sender, ImageBytes(digest=message.digest, data=self._listener.image_bytes(message.digest)))]
            case _:
                self._listener.on_attempt_message(self, message, now)
        return []

    def tick(self, now: float) -> Outbox:
        outbox = self._outbox
        self._outbox = []
        return outbox

    def reset(self, now: float) -> None:
        self._on_cluster_status(ClusterStatus(members=[]), now)
        self._outbox.clear()

    def _set_model(self, model: ModelInfo) -> None:
        self.model = model
        self._listener.on_upstream_change(self, lost_ids=set())

    def _on_cluster_status(self, cluster: ClusterStatus, now: float) -> None:
        old_ids = {member.id for member in self.cluster.members}
        new_ids = {member.id for member in cluster.members}
        has_changed = old_ids != new_ids or cluster.draining != self.cluster.draining
        if self.is_serving:
            self.missing_since = now
        self.cluster = cluster
        if not has_changed:
            return
        ready_roles = {member.role for member in cluster.members}
        self.missing = [role for role in PIPELINE_ROLES if role not in ready_roles]
        self._listener.on_upstream_change(self, lost_ids=old_ids - new_ids)
        for member_id in old_ids - new_ids:
            del self._num_attempts[member_id]
