"""The union of all messages, and their form on the wire."""

from typing import Annotated, Any

import msgpack
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tokenbus_common.errors import RequestError, describe_problem
from tokenbus_common.protocol.control import (
    AdaptersChanged,
    ClusterStatus,
    Evict,
    ExtendTimeout,
    Heartbeat,
    Hello,
    InitProcessGroup,
    MemberLeft,
    Notice,
    Ready,
    RegisterRank,
    Welcome,
)
from tokenbus_common.protocol.images import GetImage, ImageBytes, ImageEncoded
from tokenbus_common.protocol.kv_transfer import DiskOpened, Drained, Draining, FetchDone
from tokenbus_common.protocol.operator import CacheReset, CancelProfile, Profile, ResetCache, TracePart
from tokenbus_common.protocol.output import AbortOutput, DirectResult, Output, StartOutput, Tokens
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode, Failed, MetricEvent, Submit
from tokenbus_common.protocol.sparse import sparse_fields
from tokenbus_common.protocol.steps import AdapterLoaded, LoadAdapter, Step, StepResult

MAX_MESSAGE_BYTES = 256 << 20

ControlMessage = (
    Hello
    | Welcome
    | AdaptersChanged
    | Notice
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
StepMessage = Step | StepResult | LoadAdapter | AdapterLoaded
TransferMessage = DiskOpened | FetchDone | Draining | Drained
ImageMessage = GetImage | ImageBytes | ImageEncoded
OutputMessage = StartOutput | Tokens | AbortOutput | DirectResult | Output
OperatorMessage = ResetCache | CacheReset | Profile | CancelProfile | TracePart
Message = (
    ControlMessage | SchedulingMessage | StepMessage | TransferMessage | ImageMessage | OutputMessage | OperatorMessage
)

Outbox = list[tuple[str, Message]]  # (receiver id, message), in the order of sending

_validator: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


class UnknownMessageError(ValueError):
    """A message of a type that this version does not have. Its receiver skips it."""


class InvalidAttemptError(ValueError):
    """An Encode or a Submit with a valid route and an invalid request. Only that request must fail for it."""

    def __init__(self, route: Route, error: ValidationError) -> None:
        problem = error.errors(include_url=False, include_input=False)[0]
        path = problem["loc"][1:]  # The first entry is the message's type.
        if path[0] == "request":
            path = path[1:]
        cause = describe_problem(path, problem)
        if problem["type"] == "extra_forbidden":  # The gateway has accepted the field, so it is of a newer release.
            cause += " until this model's services are upgraded to the gateway's release"
        super().__init__(cause)
        self.route = route

    def to_request_error(self) -> RequestError:
        return RequestError(str(self))

    def to_failed(self) -> Failed:
        """The message for `route.gateway`."""
        return Failed(attempt=self.route.attempt, code="invalid_request", message=str(self))


def encode(record: BaseModel) -> bytes:
    packed: bytes = msgpack.packb(record, default=sparse_fields if type(record) is Encode else _fields)
    return packed


def decode(packed: bytes) -> Message:
    """Raises ValueError for anything but a valid message: an InvalidAttemptError if one request is at fault."""
    try:
        fields = msgpack.unpackb(packed, strict_map_key=False)
        return _validator.validate_python(fields)
    except TypeError as error:  # msgpack raises this for a key that cannot be hashed, such as a map
        raise ValueError(str(error)) from None
    except ValidationError as error:
        if isinstance(fields, dict) and fields.get("type") in ("encode", "submit"):
            raise InvalidAttemptError(Route.model_validate(fields.get("route")), error) from None
        problem = error.errors(include_url=False, include_input=False)[0]
        if problem["type"] == "union_tag_invalid" and not problem["loc"] and isinstance(fields["type"], str):
            raise UnknownMessageError(f"{fields['type']!r:.40}") from None
        raise


def _fields(record: BaseModel) -> dict[str, Any]:
    return record.__dict__  # model_dump would copy every column
