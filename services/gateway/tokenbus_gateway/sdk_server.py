"""The gateway's face for the SDK: a ROUTER socket over the request table. docs/sdk.md has the protocol."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

import msgpack
import zmq
from pydantic import BaseModel, Field, StrictInt, TypeAdapter, ValidationError

from tokenbus_common.bus.keys import read_key
from tokenbus_common.errors import FatalError, RequestError, explain
from tokenbus_common.protocol.output import OutputExtras
from tokenbus_common.protocol.request import MAX_REQUEST_BYTES, InferenceRequest
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import Caller, Request, RequestTable
from tokenbus_gateway.output import NO_EXTRA, OutputChunk

VERSION = 1
LEASE_SECONDS = 15.0
MAX_CLIENTS = 16384
MAX_BACKLOG = 8192  # frames that a client has yet to read
BURST = 64  # messages between two turns of the event loop


class Hello(BaseModel):
    type: Literal["hello"]
    version: StrictInt
    api_key: str | None = None


class Ping(BaseModel):
    type: Literal["ping"]


class Generate(BaseModel):
    type: Literal["generate"]
    id: StrictInt
    request: Any  # checked apart, so that its error can carry the id
    traceparent: Annotated[str, Field(max_length=256)] | None = None


class Cancel(BaseModel):
    type: Literal["cancel"]
    id: StrictInt


Command = Hello | Ping | Generate | Cancel
_commands: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])


@dataclass
class _Client:
    heard: float
    tenant: str
    requests: dict[int, Request] = field(default_factory=dict)


class SdkServer:
    def __init__(self, table: RequestTable, settings: GatewaySettings) -> None:
        self._table, self._loop = table, asyncio.get_running_loop()
        self._clients: dict[bytes, _Client] = {}
        self._replies: dict[bytes, list[dict[str, Any]]] = {}  # each client's go out as one frame
        self._context = zmq.Context()
        self._router = router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = True  # else it drops silently for a slow or a departed client
        router.sndhwm, router.rcvhwm, router.maxmsgsize = MAX_BACKLOG, BURST, MAX_REQUEST_BYTES
        router.linger, router.ipv6 = 1000, ":" in settings.host
        if settings.sdk_key:
            router.curve_secretkey, router.curve_server = read_key(settings.sdk_key)[1], True
        host = {"localhost": "127.0.0.1"}.get(settings.host, f"[{settings.host}]" if router.ipv6 else settings.host)
        try:
            router.bind(f"tcp://{host}:{settings.zmq_port}")
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            raise FatalError(f"cannot listen on {settings.host}:{settings.zmq_port} (--zmq-port): {cause}") from None
        self._loop.add_reader(router.FD, self._receive)
        self._expire_leases()

    def close(self) -> None:
        self._flush()
        self._expiry.cancel()
        self._loop.remove_reader(self._router.FD)
        self._router.close()
        self._context.term()

    def _receive(self) -> None:
        for _ in range(BURST):
            if self._router.closed or not self._router.poll(0):
                return
            identity, *frames = self._router.recv_multipart()
            try:
                (packed,) = frames
                command = _commands.validate_python(msgpack.unpackb(packed, strict_map_key=False))
            except (ValueError, TypeError) as error:
                cause = explain(error) if isinstance(error, ValidationError) else "not one frame of msgpack"
                self._refuse(identity, None, "protocol", cause)
            else:
                self._obey(identity, command, len(packed))
        self._loop.call_soon(self._receive)  # the socket signals only a change, not what is left

    def _obey(self, identity: bytes, command: Command, size: int) -> None:
        now, client = time.monotonic(), self._clients.get(identity)
        if isinstance(command, Hello):
            return self._greet(identity, command, now)
        if client is None:
            return self._refuse(identity, None, "no_lease", "this connection has no lease; say hello on a new one")
        client.heard = now
        if isinstance(command, Ping):
            self._reply(
                identity, {"type": "pong", "serving": not (self._table.missing or self._table.admission.draining)}
            )
        elif isinstance(command, Generate):
            self._open(identity, client, command, size)
        elif request := client.requests.pop(command.id, None):
            self._table.cancel(request)
        return None

    def _greet(self, identity: bytes, hello: Hello, now: float) -> None:
        if hello.version != VERSION:
            self._refuse(identity, None, "protocol", f"the server speaks version {VERSION}, not {hello.version}")
        elif len(self._clients) >= MAX_CLIENTS:
            self._refuse(identity, None, "overloaded", f"{MAX_CLIENTS} clients are connected, which is the limit")
        else:
            try:
                self._clients.setdefault(identity, _Client(now, self._table.admission.tenant(hello.api_key)))
            except RequestError as error:
                return self._refuse(identity, None, error.code, str(error))
            self._reply(identity, {"type": "welcome", "version": VERSION, "lease": LEASE_SECONDS})
        return None

    def _open(self, identity: bytes, client: _Client, command: Generate, size: int) -> None:
        if command.id in client.requests:
            return self._refuse(identity, None, "protocol", f"the id {command.id} is that of an open request")
        try:
            self._table.admission.check_size(size, self._table.model)
            listener = partial(self._forward, identity, client, command.id)
            ask, caller = InferenceRequest.model_validate(command.request), Caller(client.tenant, command.traceparent)
            client.requests[command.id] = self._table.open(ask, listener, client.heard, caller)
        except ValidationError as error:
            return self._refuse(identity, command.id, "invalid_request", explain(error))
        except RequestError as error:
            return self._refuse(identity, command.id, error.code, str(error))
        return self._reply(identity, {"type": "opened", "id": command.id})

    def _forward(self, identity: bytes, client: _Client, request_id: int, event: OutputChunk | RequestError) -> None:
        if isinstance(event, RequestError):
            del client.requests[request_id]
            self._refuse(identity, request_id, event.code, str(event))
        elif not event.opening:
            reply = {"type": "piece", "id": request_id, "text": event.text, "token_ids": event.token_ids}
            if event.extra is not NO_EXTRA:
                reply |= _fields(event.extra)
            model, ask = self._table.model, client.requests[request_id].inputs
            if model and ask.model and (digest := model.adapter_digest(ask.model)):
                reply["adapter_digest"] = digest
            if event.vector:
                reply["vector"] = event.vector
            if event.usage:
                del client.requests[request_id]
                reply |= {"finish_reason": event.finish_reason, "usage": vars(event.usage)}
            self._reply(identity, reply)

    def _refuse(self, identity: bytes, request_id: int | None, code: str, message: str) -> None:
        self._reply(identity, {"type": "error", "id": request_id, "code": code, "message": message})

    def _reply(self, identity: bytes, reply: dict[str, Any]) -> None:
        if not self._replies:
            self._loop.call_soon(self._flush)
        self._replies.setdefault(identity, []).append(reply)

    def _flush(self) -> None:
        batches, self._replies = self._replies, {}
        for identity, replies in batches.items():
            packed = msgpack.packb(replies)  # first, so that no error can leave a message half sent
            try:
                self._router.send(identity, zmq.SNDMORE | zmq.DONTWAIT)
                self._router.send(packed, zmq.DONTWAIT)
            except zmq.ZMQError:  # it has left, or its backlog is full
                self._drop(identity)
        self._loop.call_soon(self._receive)  # a send may swallow the socket's signal

    def _drop(self, identity: bytes) -> None:
        if client := self._clients.pop(identity, None):
            for request in client.requests.values():
                self._table.cancel(request)

    def _expire_leases(self) -> None:
        now = time.monotonic()
        for identity in [each for each, client in self._clients.items() if now - client.heard > LEASE_SECONDS]:
            self._drop(identity)
        self._expiry = self._loop.call_later(LEASE_SECONDS / 5, self._expire_leases)


def _fields(extra: OutputExtras) -> dict[str, Any]:
    """Those that are not empty. The protocol has a map for each token, where the bus has columns."""
    scored = {"logprobs": extra.logprobs, "prompt_logprobs": extra.prompt_logprobs}
    fields = extra.model_dump(exclude=set(scored), exclude_defaults=True)
    for name, details in scored.items():
        for detail in details:
            top = [each._asdict() for each in detail.top]
            fields.setdefault(name, []).append(detail.chosen._asdict() | ({"top": top} if top else {}))
    return fields
