"""The union of all messages, and their form on the wire."""

from typing import Annotated, Any

import msgpack
from pydantic import BaseModel, Field, TypeAdapter

from tokenbus_common.protocol.control import (
    Dismiss,
    Excuse,
    Gone,
    Heartbeat,
    Hello,
    Meet,
    Offer,
    Ready,
    Roster,
    Welcome,
)
from tokenbus_common.protocol.operator import CacheReset, CancelProfile, Profile, ResetCache, TracePart
from tokenbus_common.protocol.output import Answer, Close, Open, Output, Tokens
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode, Failed, Notice, Submit
from tokenbus_common.protocol.steps import Step, StepResult

MAX_MESSAGE_BYTES = 256 << 20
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
