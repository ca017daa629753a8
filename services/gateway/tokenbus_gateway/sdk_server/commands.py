"""The commands of the SDK protocol, and their parsing from a client's bytes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt, TypeAdapter, ValidationError

from tokenbus_common.errors import RequestError, explain
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_gateway.sdk_server.unpacking import UnpackError, split_map, unpack
from tokenbus_gateway.size_limit import SizeLimit

MAX_COMMAND_FIELDS = 32
MAX_ENVELOPE_BYTES = 16 << 10  # of a command, apart from its request
MAX_TRACEPARENT_LENGTH = 256
MAX_CAUSE_LENGTH = 500  # A validation error may quote the client's input.


class ProtocolError(Exception):
    """A frame is no valid command."""


class Hello(BaseModel):
    type: Literal["hello"]
    version: StrictInt
    api_key: str | None = None


class Ping(BaseModel):
    type: Literal["ping"]


class Generate(BaseModel):
    type: Literal["generate"]
    id: StrictInt
    request: bytes  # still packed, so that it costs nothing without a lease and its errors can carry the id
    traceparent: Any = None  # checked later, so that its error can carry the id too
    # These stand beside the request, because an older gateway ignores unknown fields only here.
    model_digest: str | None = None
    prompt_time: str | None = None
    images_digest: str | None = None


class Cancel(BaseModel):
    type: Literal["cancel"]
    id: StrictInt


Command = Hello | Ping | Generate | Cancel
_command_schema: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])


def parse_command(frame: bytes) -> Command:
    """Raises ProtocolError for anything but a valid command."""
    try:
        return _command_schema.validate_python(_unpack_envelope(frame))
    except UnpackError as error:
        raise ProtocolError(str(error)) from None
    except ValidationError as error:
        raise ProtocolError(explain(error)[:MAX_CAUSE_LENGTH]) from None


def parse_request(command: Generate, size_limit: SizeLimit) -> InferenceRequest:
    """Raises RequestError for anything but a valid request."""
    try:
        fields = unpack(command.request)
        size_limit.check_parsed(len(command.request), fields)
        if isinstance(fields, dict):
            if command.model_digest is not None:
                fields["model_digest"] = command.model_digest
            if command.prompt_time is not None:
                fields["prompt_time"] = command.prompt_time
        return InferenceRequest.model_validate(fields)
    except UnpackError as error:
        raise RequestError(str(error)) from None
    except ValidationError as error:
        raise RequestError(explain(error)[:MAX_CAUSE_LENGTH]) from None


def parse_traceparent(command: Generate) -> str | None:
    """Raises RequestError for anything but a short text or none."""
    traceparent = command.traceparent
    if traceparent is None or (isinstance(traceparent, str) and len(traceparent) <= MAX_TRACEPARENT_LENGTH):
        return traceparent
    raise RequestError(f"traceparent: must be a text of at most {MAX_TRACEPARENT_LENGTH} characters")


def _unpack_envelope(frame: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    num_unpacked_bytes = 0

    def unpack_small(packed: bytes) -> Any:
        nonlocal num_unpacked_bytes
        num_unpacked_bytes += len(packed)
        if num_unpacked_bytes > MAX_ENVELOPE_BYTES:
            raise ProtocolError(f"apart from its request, a command may have {MAX_ENVELOPE_BYTES} bytes")
        return unpack(packed)

    for packed_name, packed_value in split_map(frame, MAX_COMMAND_FIELDS):
        name = unpack_small(packed_name)
        if name == "request":
            fields[name] = packed_value
        elif isinstance(name, str):
            fields[name] = unpack_small(packed_value)
    return fields
