"""The messages by which members join and leave the bus, and the status of the cluster."""

from typing import Literal

from tokenbus_common.model.info import ModelCard
from tokenbus_common.protocol.records import Record
from tokenbus_common.settings import SharedSettings

PROTOCOL = 2
HUB = "the-scheduler---"  # an address of a member id's length, since topics match by prefix
Role = Literal["gateway", "tokenizer", "scheduler", "worker", "detokenizer", "operator"]
SERVICES: list[Role] = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]  # in a request's order


class Hello(Record):
    type: Literal["hello"] = "hello"
    protocol: int
    role: Role
    host: str
    pid: int


class Welcome(Record):
    type: Literal["welcome"] = "welcome"
    model: ModelCard
    settings: SharedSettings
    member: str = ""  # the receiver's id


class Heartbeat(Record):
    type: Literal["heartbeat"] = "heartbeat"


class Excuse(Record):
    """Until its next excuse, the member may be silent for that much longer than the member timeout."""

    type: Literal["excuse"] = "excuse"
    seconds: float


class Dismiss(Record):
    """The member is off the bus. Unless that is final, it joins again."""

    type: Literal["dismiss"] = "dismiss"
    reason: str
    final: bool = False


class Capacity(Record):
    blocks: int
    batch_size: int
    batch_tokens: int
    host_blocks: int = 0
    states: int = 0  # places in the state cache, for running sequences and for snapshots; 0 if the model keeps none
    drafts: int = 0  # the most tokens that it drafts for one sequence in one step
    draft_rows: int = 0  # it drafts only while a step has fewer rows than this


class Ready(Record):
    type: Literal["ready"] = "ready"
    capacity: Capacity | None = None  # from a worker


class Gone(Record):
    """A member's last word, or the hub's word on a member that it has lost."""

    type: Literal["gone"] = "gone"
    reason: str
    orderly: bool = False  # no request is to blame


class Offer(Record):
    """A worker has loaded its slice of the weights and waits for the rest of its group."""

    type: Literal["offer"] = "offer"
    group: str
    rank: int
    ranks: int
    weights: str  # a digest
    arithmetic: str  # groups that agree in this compute the same bits


class Meet(Record):
    """All ranks of the group are there."""

    type: Literal["meet"] = "meet"
    meeting: str  # new each time, so that nothing of an earlier meeting is taken for this one's


class Blocks(Record):
    used: int = 0
    cached: int = 0
    total: int = 0


class Member(Record):
    role: Role
    id: str
    host: str
    pid: int
    running: int = 0  # requests that it is working on
    group: str | None = None
    rank: int | None = None
    blocks: Blocks | None = None


class Roster(Record):
    """The members that are ready, and the load."""

    type: Literal["roster"] = "roster"
    members: list[Member]
    running: int = 0
    waiting: int = 0
    blocks: Blocks = Blocks()
