"""What surrounds the handler of every route: the body's limits, its ignored fields, and the record of a refusal."""

from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.protocol.validation import ignoring_unknown_fields
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.body import CountedRequest
from tokenbus_gateway.http.errors import to_request_error
from tokenbus_gateway.http.request_ids import caller_of

IGNORED_HEADER = "X-Tokenbus-Ignored"
MAX_NAME_CHARS = 64  # in that header and in the log
MAX_LOGGED_NAMES = 1024  # in the life of a gateway

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def route_class(table: RequestTable) -> type[APIRoute]:
    """The class of all routes of one application."""
    logged_names: set[str] = set()

    def report_ignored(names: list[str], response: Response) -> None:
        response.headers[IGNORED_HEADER] = ", ".join(names)
        table.metrics.ignored_fields.inc(len(names))
        for name in names:
            if name not in logged_names and len(logged_names) < MAX_LOGGED_NAMES:
                logged_names.add(name)
                log.warning("a field of a request is ignored", field=name)

    async def handle(handler: Handler, request: Request) -> Response:
        ignored_names: dict[str, None] = {}
        try:
            with nullcontext() if table.plan.settings.strict_fields else ignoring_unknown_fields(ignored_names):
                # With a request of its own, the handler frees the body when it returns and not when a stream ends.
                response = await _call(handler, CountedRequest(request.scope, request.receive))
        except RequestError as error:
            if request.method == "POST":  # a failed health check is no refused request
                table.record_refusal(error, caller_of(request.scope))
            raise
        if ignored_names:
            report_ignored([_printable(name) for name in ignored_names], response)
        return response

    class Route(APIRoute):
        def get_route_handler(self) -> Handler:
            handler = super().get_route_handler()

            async def route_handler(request: Request) -> Response:
                return await handle(handler, request)

            return route_handler

    return Route


async def _call(handler: Handler, request: Request) -> Response:
    """Raises every refusal as a RequestError."""
    try:
        return await handler(request)
    except (RequestValidationError, ValidationError, HTTPException) as error:
        raise to_request_error(error) from None


def _printable(name: str) -> str:
    """The name with percent-encoding, which leaves no comma, space or control character."""
    return quote(name[:MAX_NAME_CHARS], safe="", errors="replace")[:MAX_NAME_CHARS] or '""'
