"""The union of all messages, and their form on the wire."""

from typing import Annotated, Any

import msgpack
from pydantic import BaseModel, Field, TypeAdapter

from tokenbus_common.protocol.control import (
    ClusterStatus,
    Evict,
    ExtendTimeout,
    Heartbeat,
    Hello,
    InitProcessGroup,
    MemberLeft,
    Ready,
    RegisterRank,
    Welcome,
)
from tokenbus_common.protocol.operator import CacheReset, CancelProfile, Profile, ResetCache, TracePart
from tokenbus_common.protocol.output import AbortOutput, DirectResult, Output, StartOutput, Tokens
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode, Failed, MetricEvent, Submit
from tokenbus_common.protocol.steps import Step, StepResult

MAX_MESSAGE_BYTES = 256 << 20

ControlMessage = (
    Hello
    | Welcome
    | Heartbeat
    | ExtendTimeout
    | Evict
    | Ready
    | MemberLeft
    | RegisterRank
    | InitProcessGroup
    | ClusterStatus
)
SchedulingMessage = Encode | Submit | Cancel | Accepted | MetricEvent | Failed
StepMessage = Step | StepResult
OutputMessage = StartOutput | Tokens | AbortOutput | DirectResult | Output
OperatorMessage = ResetCache | CacheReset | Profile | CancelProfile | TracePart
Message = ControlMessage | SchedulingMessage | StepMessage | OutputMessage | OperatorMessage

Outbox = list[tuple[str, Message]]  # (receiver id, message), in the order of sending

_validator: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(record: BaseModel) -> bytes:
    packed: bytes = msgpack.packb(record, default=_fields)
    return packed


def decode(packed: bytes) -> Message:
    """Raises ValueError for anything but a valid message."""
    try:
        fields = msgpack.unpackb(packed, strict_map_key=False)
        return _validator.validate_python(fields)
    except TypeError as error:  # msgpack raises this for a key that cannot be hashed, such as a map
        raise ValueError(str(error)) from None


def _fields(record: BaseModel) -> dict[str, Any]:
    return record.__dict__  # model_dump would copy every column
