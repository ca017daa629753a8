"""The messages by which members join and leave the bus, and the status of the cluster."""

from typing import Literal

from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.records import Record
from tokenbus_common.settings import SharedSettings

PROTOCOL = 3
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
    model: ModelInfo
    settings: SharedSettings
    member_id: str = ""  # the receiver's id


class Heartbeat(Record):
    type: Literal["heartbeat"] = "heartbeat"


class ExtendTimeout(Record):
    """Until its next excuse, the member may be silent for that much longer than the member timeout."""

    type: Literal["extend_timeout"] = "extend_timeout"
    seconds: float


class Evict(Record):
    """The member is off the bus. Unless that is final, it joins again."""

    type: Literal["dismiss"] = "dismiss"
    reason: str
    final: bool = False


class Capacity(Record):
    num_blocks: int
    max_batch_size: int
    max_batch_tokens: int
    num_host_blocks: int = 0
    num_state_slots: int = (
        0  # places in the state cache, for running sequences and for snapshots; 0 if the model keeps none
    )
    max_draft_tokens: int = 0  # the most tokens that it drafts for one sequence in one step
    draft_rows: int = 0  # it drafts only while a step has fewer rows than this


class Ready(Record):
    type: Literal["ready"] = "ready"
    capacity: Capacity | None = None  # from a worker


class MemberLeft(Record):
    """A member's last word, or the hub's word on a member that it has lost."""

    type: Literal["member_left"] = "member_left"
    reason: str
    graceful: bool = False  # no request is to blame


class RegisterRank(Record):
    """A worker has loaded its slice of the weights and waits for the rest of its group."""

    type: Literal["register_rank"] = "register_rank"
    group: str
    rank: int
    world_size: int
    weights_digest: str  # a digest
    numerics_id: str  # groups that agree in this compute the same bits
    group_settings: dict[str, str] = {}  # by flag, such as "--dtype": the values that all ranks of a group must share


class InitProcessGroup(Record):
    """All ranks of the group are there."""

    type: Literal["init_process_group"] = "init_process_group"
    rendezvous_id: str  # new each time, so that nothing of an earlier meeting is taken for this one's


class BlockUsage(Record):
    used: int = 0
    cached: int = 0
    total: int = 0


class MemberInfo(Record):
    role: Role
    id: str
    host: str
    pid: int
    running: int = 0  # requests that it is working on
    group: str | None = None
    rank: int | None = None
    blocks: BlockUsage | None = None


class ClusterStatus(Record):
    """The members that are ready, and the load."""

    type: Literal["cluster_status"] = "cluster_status"
    members: list[MemberInfo]
    running: int = 0
    waiting: int = 0
    blocks: BlockUsage = BlockUsage()
