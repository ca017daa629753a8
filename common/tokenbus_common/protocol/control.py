"""The messages by which members join and leave the bus, and the status of the cluster."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from tokenbus_common.protocol.kv_transfer import CacheInventory
from tokenbus_common.protocol.model_info import AdapterInfo, ModelInfo
from tokenbus_common.protocol.records import Record
from tokenbus_common.settings import Phase, SharedSettings

PROTOCOL = 5  # the version of the bus's messages
MEMBER_ID_LENGTH = 16  # all ids have one length, since ZeroMQ matches subscriptions by prefix
HUB = "the-scheduler".ljust(MEMBER_ID_LENGTH, "-")  # the id to which members send what is for the scheduler
NO_LIMIT = 1 << 30
Role = Literal["gateway", "tokenizer", "scheduler", "worker", "detokenizer", "operator"]
SERVICES: list[Role] = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]  # in a request's order
PIPELINE_ROLES: list[Role] = ["scheduler", "tokenizer", "worker", "detokenizer"]  # what a bus needs in order to serve
ROLES_ONE_VERSION_AHEAD: list[Role] = ["gateway", "operator"]  # A hub also admits these with PROTOCOL + 1.


class Hello(Record):
    """A member's first message. Its tag and fields never change, so that any two versions can compare `protocol`."""

    type: Literal["hello"] = "hello"
    protocol: int
    role: Role
    host: str
    pid: int


def _drop_unknown_settings(settings: Any) -> Any:
    """A scheduler of another version may have a setting that this one lacks."""
    if not isinstance(settings, dict):
        return settings
    return {name: value for name, value in settings.items() if name in SharedSettings.model_fields}


class Welcome(Record):
    """The scheduler's answer to a Hello: what the member must load, and the settings that all members share."""

    type: Literal["welcome"] = "welcome"
    model: ModelInfo
    settings: Annotated[SharedSettings, BeforeValidator(_drop_unknown_settings)]
    protocol: int = PROTOCOL  # the scheduler's
    member_id: str = ""  # the receiver's id
    generation: str = ""  # the digest of the model's settings, if a config file gives them
    cache_epoch: int = 0  # of the last `reset-cache` before this scheduler's start, if it has a --disk-cache


class AdaptersChanged(Record):
    """The new list of `ModelInfo.adapters`, from the scheduler's supervisor to the scheduler, and on to its members."""

    type: Literal["adapters_changed"] = "adapters_changed"
    adapters: list[AdapterInfo]


class Notice(Record):
    """Supervisor to scheduler: what to tell the gateways, until the next Notice or until the supervisor leaves."""

    type: Literal["notice"] = "notice"
    draining: bool = False
    failures: dict[str, str] = {}


class Heartbeat(Record):
    """Sent both ways between the hub and each member. No core sees it."""

    type: Literal["heartbeat"] = "heartbeat"


class ExtendTimeout(Record):
    """The member may be silent for `seconds` longer than usual, until it sends another ExtendTimeout."""

    type: Literal["extend_timeout"] = "extend_timeout"
    seconds: float


class Evict(Record):
    """The member is off the bus, and joins again unless `final` is set. Like Hello, this message never changes."""

    type: Literal["dismiss"] = "dismiss"
    reason: str
    final: bool = False


class Capacity(Record):
    """What one worker can hold and run."""

    num_blocks: int  # in the KV cache on the device, for the full-attention layers
    max_batch_size: int
    max_batch_tokens: int
    # After running out of memory a worker starts with smaller steps, and the scheduler lets them grow again.
    initial_batch_tokens: int = NO_LIMIT
    num_host_blocks: int = 0  # in host memory, for CPU offload; as many for each kind of layer
    num_window_blocks: int = 0  # for the sliding-window layers; 0 if the model has none
    sliding_window: int = 0  # of those layers, in tokens
    has_full_attention: bool = True  # without such layers, `num_blocks` take no memory
    num_state_slots: int = 0  # for running sequences and for snapshots; 0 if the model has no recurrent state
    max_draft_tokens: int = 0  # for one sequence in one step
    draft_rows: int = 0  # speculative decoding is used only in steps with fewer tokens than this
    multi_step_seconds: float = 0  # that the steps of one multi-step may take; 0 if the worker runs none
    num_image_tokens: int = 0  # of the encoded images that it keeps; 0 if it has no vision encoder
    two_way_image_tokens: int = 0  # the most of one image, if an image must be computed in one step; else 0
    num_disk_blocks: int = 0  # in the disk cache, for the full-attention layers
    num_other_disk_blocks: int = 0  # there for the sliding-window layers, or for snapshots
    block_bytes: int = 0  # of one block of the full-attention layers
    other_block_bytes: int = 0  # of one block of the sliding-window layers, or of one snapshot


class Ready(Record):
    """The member has loaded what it needs, and can take work."""

    type: Literal["ready"] = "ready"
    capacity: Capacity | None = None  # from a worker
    inventory: CacheInventory | None = None  # from a worker that has a KV cache


class MemberLeft(Record):
    """A member's last message. The hub makes one up for a member that it has lost."""

    type: Literal["member_left"] = "member_left"
    reason: str
    graceful: bool = False  # the member left on purpose, so no request caused its loss


class RegisterRank(Record):
    """A worker has loaded its shard of the weights and waits for the rest of its group."""

    type: Literal["register_rank"] = "register_rank"
    group: str
    rank: int
    world_size: int
    weights_digest: str
    numerics_id: str  # groups with the same id compute bit-identical results
    group_settings: dict[str, str] = {}  # by flag, such as "--dtype": the values that all ranks of a group must share
    phase: Phase = "both"
    kv_format: str = ""  # Groups with the same format may exchange blocks. Empty for a worker with no KV cache.
    transfer_address: str = ""  # where other groups pull this rank's blocks; empty if they cannot


class InitProcessGroup(Record):
    """All ranks of the group have registered, and may start their rendezvous."""

    type: Literal["init_process_group"] = "init_process_group"
    rendezvous_id: str  # new each time, so that the keys of an earlier rendezvous are not read again


class BlockUsage(Record):
    """Counts of KV cache blocks. A cached block is in the prefix cache, and no sequence uses it."""

    used: int = 0
    cached: int = 0
    total: int = 0


class MemberInfo(Record):
    """One member, as /status shows it. Only a worker has a group, a rank, a phase, blocks and numerics."""

    role: Role
    id: str
    host: str
    pid: int
    running: int = 0  # the number of requests that the member is working on
    group: str | None = None
    rank: int | None = None
    phase: Phase | None = None
    blocks: BlockUsage | None = None
    numerics_id: str | None = None  # as in RegisterRank


class ClusterStatus(Record):
    """The members that are ready, and the numbers of running and waiting requests."""

    type: Literal["cluster_status"] = "cluster_status"
    members: list[MemberInfo]
    running: int = 0
    waiting: int = 0
    blocks: BlockUsage = BlockUsage()
    draining: bool = False  # The workers are about to give way to those of another bus, so start no new request here.
    failures: dict[str, str] = {}  # by the digest of any model's settings: why they cannot start
