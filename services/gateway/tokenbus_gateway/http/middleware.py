"""What stands before every route: the key, and the limit on the body."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import error_response

OPEN_PATHS = {"/", "/health", "/page/page.js", "/page/page.css"}  # to GET


def guard(app: ASGIApp, table: RequestTable) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            try:
                table.admission.check_size(size, table.model)
            except RequestError as error:  # FastAPI lets no other kind of error out of reading a body
                raise HTTPException(413, str(error)) from None
            return message

        if scope["method"] not in ("GET", "HEAD") or scope["path"] not in OPEN_PATHS:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            try:
                scope["tenant"] = table.admission.tenant(key.strip() if scheme.lower() == "bearer" else None)
            except RequestError as error:
                return await error_response(error)(scope, receive, send)
        return await app(scope, counting, send)

    return guarded
