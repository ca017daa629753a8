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
Message = (
    Hello | Welcome | Heartbeat | ExtendTimeout | Evict
    | Ready | MemberLeft | RegisterRank | Submit | Cancel | ResetCache | StepResult
    | Encode
    | InitProcessGroup | Step | Profile | CancelProfile
    | StartOutput | Tokens | AbortOutput
    | Accepted | MetricEvent | DirectResult | Output | Failed | ClusterStatus
    | CacheReset | TracePart
)  # fmt: skip
Outbox = list[tuple[str, Message]]  # each with its receiver's id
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
