"""Runs the commands of SDK clients against the request table, and keeps the clients' leases."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from time import monotonic

import msgpack

from tokenbus_common.errors import RequestError
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import STATUS_BY_CODE
from tokenbus_gateway.output import OutputChunk
from tokenbus_gateway.request import Caller, Request
from tokenbus_gateway.request_log import CLIENT_CLOSED_REQUEST, LogEntry
from tokenbus_gateway.sdk_server.commands import (
    Cancel,
    Generate,
    Hello,
    Ping,
    ProtocolError,
    parse_command,
    parse_request,
    parse_traceparent,
)
from tokenbus_gateway.sdk_server.limits import PortLimits
from tokenbus_gateway.sdk_server.replies import Reply, error_reply, piece_reply
from tokenbus_gateway.sdk_server.transport.connection import Connection
from tokenbus_gateway.sdk_server.transport.listener import listening
from tokenbus_gateway.size_limit import SizeLimit

PROTOCOL_VERSION = 1
NUM_CHECKS_PER_LEASE = 5
ROUTE = "sdk"  # in the log


@dataclass
class _Client:
    """A connection that holds a lease."""

    connection: Connection
    api_key: str | None = field(repr=False)  # It is checked for each request, since the keys may change.
    last_command_time: float = 0.0
    requests: dict[int, Request] = field(default_factory=dict)  # by the id that the client chose


@asynccontextmanager
async def serve_sdk(table: RequestTable, settings: GatewaySettings, limits: PortLimits) -> AsyncIterator[None]:
    """Serve the SDK's port for as long as the context lasts."""
    server = SdkServer(table, limits)
    async with listening(settings, limits, handler=server):
        lease_task = asyncio.create_task(server.expire_leases())
        try:
            yield
        finally:
            lease_task.cancel()
            server.flush_replies()


class SdkServer:
    def __init__(self, table: RequestTable, limits: PortLimits) -> None:
        self._table = table
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._clients: dict[Connection, _Client] = {}
        self._unsent_replies: dict[Connection, list[Reply]] = {}  # A connection's replies go out as one frame.

    async def expire_leases(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(self._limits.lease_seconds / NUM_CHECKS_PER_LEASE)
            now = monotonic()
            for connection, client in list(self._clients.items()):
                if now - client.last_command_time > self._limits.lease_seconds:
                    self._end_lease(connection)
                    connection.set_lease(False)

    def flush_replies(self) -> None:
        replies_by_connection = self._unsent_replies
        self._unsent_replies = {}
        for connection, replies in replies_by_connection.items():
            connection.send(msgpack.packb(replies))

    def on_message(self, connection: Connection, message: bytes) -> None:
        try:
            command = parse_command(message)
        except ProtocolError as error:
            self._reply(connection, error_reply(None, "protocol", str(error)))
            return
        if isinstance(command, Hello):
            self._reply(connection, self._on_hello(connection, command))
            return
        client = self._clients.get(connection)
        if client is None:
            cause = "this connection has no lease; say hello on a new one"
            self._reply(connection, error_reply(None, "no_lease", cause))
            return

        client.last_command_time = monotonic()
        match command:
            case Ping():
                is_serving = self._table.catalog.is_serving and not self._table.admission.draining
                self._reply(connection, {"type": "pong", "serving": is_serving})
            case Generate():
                self._reply(connection, self._on_generate(client, command, num_bytes=len(message)))
            case Cancel() if command.id in client.requests:
                self._cancel(client.requests.pop(command.id))

    def on_rejected_message(self, connection: Connection, cause: str) -> None:
        if not connection.has_lease:
            cause += " (this connection has no lease)"
        self._reply(connection, error_reply(None, "protocol", cause))

    def on_close(self, connection: Connection) -> None:
        self._end_lease(connection)

    def _on_hello(self, connection: Connection, hello: Hello) -> Reply:
        if hello.version != PROTOCOL_VERSION:
            return error_reply(None, "protocol", f"the server speaks version {PROTOCOL_VERSION}, not {hello.version}")
        max_clients = self._limits.with_lease.max_connections
        if connection not in self._clients and len(self._clients) >= max_clients:
            return error_reply(None, "overloaded", f"{max_clients} clients are connected, which is the limit")
        try:
            self._table.admission.tenant(hello.api_key)
        except RequestError as error:
            _log_refusal(LogEntry(), error)
            return error_reply(None, error.code, str(error))
        if connection not in self._clients:
            self._clients[connection] = _Client(connection, hello.api_key)
            connection.set_lease(True)
        self._clients[connection].last_command_time = monotonic()
        return {"type": "welcome", "version": PROTOCOL_VERSION, "lease": self._limits.lease_seconds}

    def _on_generate(self, client: _Client, command: Generate, num_bytes: int) -> Reply:
        if command.id in client.requests:
            return error_reply(None, "protocol", f"the id {command.id} is that of an open request")
        entry = LogEntry()
        tenant = ""
        try:
            tenant = self._table.admission.tenant(client.api_key)
            entry.tenant = self._table.metrics.tenant_label(tenant)
            size_limit = SizeLimit.of(self._table.catalog, may_be_chat=True)
            size_limit.check_whole(num_bytes)
            caller = Caller(tenant, parse_traceparent(command), entry, command.images_digest)
            inputs = parse_request(command, size_limit)
        except RequestError as error:
            self._table.record_refusal(error, Caller(tenant))
            _log_refusal(entry, error)
            return error_reply(command.id, error.code, str(error))
        listener = partial(self._on_output, client, command.id)
        try:
            request = self._table.open(inputs, listener, client.last_command_time, caller)
        except RequestError as error:  # The table has counted this refusal.
            _log_refusal(entry, error)
            return error_reply(command.id, error.code, str(error), error.retry_after)
        client.requests[command.id] = request
        return {"type": "opened", "id": command.id}

    def _on_output(self, client: _Client, request_id: int, event: OutputChunk | RequestError) -> None:
        if isinstance(event, RequestError):
            _log_end(client.requests.pop(request_id), STATUS_BY_CODE[event.code])
            self._reply(client.connection, error_reply(request_id, event.code, str(event)))
            return
        if event.opening:
            return

        reply = piece_reply(request_id, event)
        request = client.requests[request_id]
        model = request.model
        inputs = request.inputs
        is_first_piece = len(request.output_token_ids) == len(inputs.output) + len(event.token_ids)
        if request.adapter:
            reply["adapter_digest"] = request.adapter.digest
        if event.usage:
            _log_end(client.requests.pop(request_id), HTTPStatus.OK.value)
        elif is_first_piece:
            # With these fields another gateway can continue the reply from the same model and the same prompt.
            if model:
                reply["model_digest"] = model.digest
            if inputs.prompt_time:
                reply["prompt_time"] = inputs.prompt_time
            if request.images:
                reply["images_digest"] = request.images.digest
        self._reply(client.connection, reply)

    def _reply(self, connection: Connection, reply: Reply) -> None:
        if not self._unsent_replies:
            self._loop.call_soon(self.flush_replies)
        self._unsent_replies.setdefault(connection, []).append(reply)

    def _end_lease(self, connection: Connection) -> None:
        client = self._clients.pop(connection, None)
        if client:
            for request in client.requests.values():
                self._cancel(request)

    def _cancel(self, request: Request) -> None:
        self._table.cancel(request)
        _log_end(request, CLIENT_CLOSED_REQUEST)


def _log_end(request: Request, status: int) -> None:
    assert request.log_entry
    request.log_entry.write(ROUTE, status)


def _log_refusal(entry: LogEntry, error: RequestError) -> None:
    entry.set_error(error)
    entry.write(ROUTE, STATUS_BY_CODE[error.code])
