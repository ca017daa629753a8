"""Every message on the bus, grouped by its receiver, and their form on the wire.

Messages that go out at every step are columns: lists of equal length with one entry for each sequence or token.
"""

from typing import Annotated, Any, Literal, NamedTuple

import msgpack
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from tokenbus_common.errors import ErrorCode
from tokenbus_common.model_card import ModelCard
from tokenbus_common.request import Ask, FinishReason, Sampling
from tokenbus_common.settings import SharedSettings

PROTOCOL = 2
BLOCK_TOKENS = 16
MAX_MESSAGE_BYTES = 256 << 20
HUB = "the-scheduler---"  # an address of a member id's length, since topics match by prefix

Role = Literal["gateway", "tokenizer", "scheduler", "worker", "detokenizer", "operator"]
SERVICES: list[Role] = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]  # in a request's order


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Route(Record):
    """One attempt at a request, and who takes part in it."""

    request: str
    attempt: int  # unique among all gateways; messages after the first name only this
    gateway: str
    detokenizer: str
    tenant: str = ""  # each has a prefix cache of its own
    traceparent: str | None = None


class Reading(Record):
    """What the detokenizer is to look for in a reply."""

    reasoning: Literal["off", "possible", "begun"] = "off"  # begun: the prompt has opened it
    tool_format: str | None = None
    tools: list[str] = []
    parallel_calls: bool = True
    call_salt: int = 0  # tells this reply's call ids from those of other turns
    new_text: bool = False  # the reply begins a text of its own, where a completion continues its prompt


class Score(Record):
    """A token's log-probability under the model itself, before any penalty, and the likeliest tokens'."""

    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class Capacity(Record):
    blocks: int
    batch_size: int
    batch_tokens: int
    host_blocks: int = 0
    states: int = 0  # places in the state cache, for running sequences and for snapshots; 0 if the model keeps none
    drafts: int = 0  # the most tokens that it drafts for one sequence in one step
    draft_rows: int = 0  # it drafts only while a step has fewer rows than this


# Between the hub and any member. Hello and Dismiss keep their shape in every version of the protocol.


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


# To the scheduler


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


class Submit(Record):
    type: Literal["submit"] = "submit"
    route: Route
    prompt: list[int]
    output: list[int]
    sampling: Sampling
    stop_tokens: list[int]  # the request's and, unless it ignores them, the model's
    patience: float  # seconds to wait for a group that can hold it
    grammar: str | None = None
    reading: Reading = Reading()
    adapter: int | None = None  # its index in the model's card


class Cancel(Record):
    type: Literal["cancel"] = "cancel"
    attempt: int


class ResetCache(Record):
    """From an operator, who gets a CacheReset."""

    type: Literal["reset_cache"] = "reset_cache"


class StepResult(Record):
    type: Literal["step_result"] = "step_result"
    number: int
    sequences: list[int]  # one that has had drafts accepted is here several times in a row
    tokens: list[int]
    stopped: list[int]  # the sequences whose last token here is a stop token
    scores: dict[int, Score] = {}  # by row
    drafted: dict[int, int] = {}  # this and the following are by sequence, for those that have any
    prompt_scores: dict[int, list[Score]] = {}
    vectors: dict[int, list[float]] = {}
    failures: dict[int, str] = {}


# To a tokenizer


class Encode(Record):
    type: Literal["encode"] = "encode"
    route: Route
    ask: Ask
    patience: float


# To a worker


class Meet(Record):
    """All ranks of the group are there."""

    type: Literal["meet"] = "meet"
    meeting: str  # new each time, so that nothing of an earlier meeting is taken for this one's


class Join(Record):
    sequence: int
    tokens: list[int]
    prompt_length: int
    computed: int  # tokens whose KV the blocks already hold
    blocks: list[int]
    sampling: Sampling
    stop_tokens: list[int]
    grammar: str | None = None
    score_prompt: bool = False
    adapter: int | None = None
    state: int = 0  # its place in the state cache. A row at position 0 reads nothing from it.


class Step(Record):
    """What has changed since the last step, in the order in which it applies, and what to compute."""

    type: Literal["step"] = "step"
    number: int
    leaves: list[int]
    joins: list[Join]
    grown: list[int]  # sequences, each of which gets the block beside it
    new_blocks: list[int]
    swaps_out: list[tuple[int, int]] = []  # (block, host block), all at once
    swaps_in: list[tuple[int, int]] = []  # (host block, block), all at once
    state_copies: list[tuple[int, int]] = []  # (from, to), one after the other
    sequences: list[int]
    counts: list[int]  # tokens to compute
    drafts: dict[int, int] = {}  # by sequence: the further tokens that the worker may try, after a count of 1


class Profile(Record):
    """From an operator, who gets the trace in parts."""

    type: Literal["profile"] = "profile"
    steps: int
    seconds: float  # after which the trace ends with the steps that it has


class CancelProfile(Record):
    type: Literal["cancel_profile"] = "cancel_profile"


# To a detokenizer


class Open(Record):
    """Sent just ahead of an attempt's first token."""

    type: Literal["open"] = "open"
    route: Route
    output: list[int]
    sampling: Sampling
    cached_tokens: int
    reading: Reading = Reading()
    echo: list[int] = []  # the prompt, if it is to come back
    prompt_scores: list[Score] = []  # of all its tokens but the first


class Tokens(Record):
    type: Literal["tokens"] = "tokens"
    attempts: list[int]
    tokens: list[int]
    ends: dict[int, FinishReason]  # attempts whose last token is here
    scores: dict[int, Score] = {}  # by row


class Close(Record):
    """The attempt has ended with no last token."""

    type: Literal["close"] = "close"
    attempt: int


# To a gateway


class Accepted(Record):
    type: Literal["accepted"] = "accepted"
    attempt: int
    prompt_tokens: int


class Notice(Record):
    """For the gateway's metrics."""

    type: Literal["notice"] = "notice"
    attempt: int
    event: Literal["started", "preempted", "recovered", "drafted"]
    seconds: float = 0  # that it waited to start
    drafted: int = 0  # tokens, since the last such notice
    accepted: int = 0  # of those


class Answer(Record):
    """The whole of a reply that is not generated."""

    type: Literal["answer"] = "answer"
    attempt: int
    tokens: list[int] = []
    text: str = ""
    vector: list[float] = []


class End(Record):
    reason: FinishReason
    cached_tokens: int
    at_stop_string: bool = False


class Candidate(NamedTuple):
    id: int
    bytes: bytes
    special: bool
    logprob: float | None  # None for a prompt's first token


class TokenDetail(Record):
    """The chosen token, then the likeliest in its place. Records in place of columns would take 20 times as long."""

    ids: list[int]
    spellings: list[bytes]
    specials: list[bool]
    logprobs: list[float | None]

    @property
    def chosen(self) -> Candidate:
        return Candidate(self.ids[0], self.spellings[0], self.specials[0], self.logprobs[0])

    @property
    def top(self) -> list[Candidate]:
        return list(map(Candidate, self.ids, self.spellings, self.specials, self.logprobs))[1:]


class CallPart(Record):
    """A call's first part has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class Extra(Record):
    """What a token brings besides its text."""

    reasoning: str = ""
    calls: list[CallPart] = []
    logprobs: list[TokenDetail] = []
    echo: str = ""
    prompt_logprobs: list[TokenDetail] = []


class Output(Record):
    type: Literal["output"] = "output"
    attempts: list[int]
    tokens: list[int]
    texts: list[str]
    ends: dict[int, End]
    extras: dict[int, Extra] = {}  # by row


class Failed(Record):
    type: Literal["failed"] = "failed"
    attempt: int
    code: ErrorCode
    message: str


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


# To an operator, who also gets a Roster for each Ready that it sends


class CacheReset(Record):
    type: Literal["cache_reset"] = "cache_reset"
    blocks: int  # that the prefix cache has forgotten


class TracePart(Record):
    type: Literal["trace_part"] = "trace_part"
    steps: int = 0
    gzipped: bytes = b""  # a Chrome trace of those steps
    last: bool
    failure: str | None = None


Message = (
    Hello | Welcome | Heartbeat | Excuse | Dismiss
    | Ready | Gone | Offer | Submit | Cancel | ResetCache | StepResult
    | Encode
    | Meet | Step | Profile | CancelProfile
    | Open | Tokens | Close
    | Accepted | Notice | Answer | Output | Failed | Roster
    | CacheReset | TracePart
)  # fmt: skip
Mail = list[tuple[str, Message]]  # each with its receiver's id

_schema: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(record: BaseModel) -> bytes:
    packed: bytes = msgpack.packb(record, default=_fields)
    return packed


def decode(packed: bytes) -> Message:
    """Raises ValueError for anything but a valid message."""
    try:
        return _schema.validate_python(msgpack.unpackb(packed, strict_map_key=False))
    except TypeError as error:  # a map as a map's key
        raise ValueError(str(error)) from None


def _fields(record: BaseModel) -> dict[str, Any]:
    return record.__dict__  # model_dump would copy every column
