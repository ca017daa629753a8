"""The outermost middleware: it gives each HTTP request an id, returns that in headers, and writes the log line."""

import re
from collections.abc import Awaitable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_gateway.http.routes.page import PAGE_PATHS
from tokenbus_gateway.request import Caller
from tokenbus_gateway.request_log import CLIENT_CLOSED_REQUEST, LogEntry

REQUEST_ID_HEADERS = ("X-Request-Id", "Request-Id")  # Anthropic's clients read the second.
CLIENT_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
# Probes, scrapes and the live page ask for these all day.
POLLED_PATHS = {"/live", "/ready", "/health", "/metrics", "/status", *PAGE_PATHS}
UNKNOWN_ROUTE = "unknown"


def caller_of(scope: Scope) -> Caller:
    return Caller(scope.get("tenant", ""), Headers(scope=scope).get("traceparent"), scope["log_entry"])


def id_headers(entry: LogEntry) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), entry.x_request_id.encode()) for name in REQUEST_ID_HEADERS]


def identify_and_log(app: ASGIApp, known_paths: set[str]) -> ASGIApp:
    """Middleware that puts a LogEntry in `scope["log_entry"]`. A path that is not known is not logged."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        client_id = Headers(scope=scope).get("x-request-id", "")
        entry = LogEntry(client_id) if CLIENT_REQUEST_ID.fullmatch(client_id) else LogEntry()
        entry = scope.setdefault("log_entry", entry)  # The connection may have refused the request already.
        path = scope["path"]
        status = CLIENT_CLOSED_REQUEST

        # This is no coroutine, which spares each event of a stream one frame.
        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *id_headers(entry)]
            return send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            if _is_logged(scope["method"], path, status):
                route = path if path in known_paths else getattr(scope.get("route"), "path", UNKNOWN_ROUTE)
                _write(entry, route, entry.connection_status or status)

    return middleware


def log_connection_refusal(scope: Scope | None, error: RequestError, status: int) -> LogEntry:
    """`scope` is that of a request that has reached the application, whose middleware then writes the line."""
    entry: LogEntry = scope.setdefault("log_entry", LogEntry()) if scope else LogEntry()
    entry.set_error(error)
    entry.connection_status = status
    if scope is None:
        entry.write(UNKNOWN_ROUTE, status)
    return entry


def _is_logged(method: str, path: str, status: int) -> bool:
    if method == "OPTIONS":  # a browser's preflight request
        return status >= HTTPStatus.BAD_REQUEST
    return method not in ("GET", "HEAD") or path not in POLLED_PATHS


def _write(entry: LogEntry, route: str, status: int) -> None:
    if status == CLIENT_CLOSED_REQUEST:
        entry.is_cancelled = True
    elif status >= HTTPStatus.BAD_REQUEST and not entry.error_code:  # an unknown path or method, or a bug
        entry.error_code = "internal" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request"
    entry.write(route, status)
