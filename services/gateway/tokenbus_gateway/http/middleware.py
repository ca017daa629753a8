"""The checks that come before every route: the API key, and the size of the body."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import error_response

PUBLIC_PATHS = {"/", "/health", "/page/page.js", "/page/page.css"}  # GET and HEAD need no API key here


def check_key_and_size(app: ASGIApp, table: RequestTable) -> ASGIApp:
    """Middleware that answers with 401, or else puts the key's tenant in `scope["tenant"]`."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        num_body_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal num_body_bytes
            message = await receive()
            num_body_bytes += len(message.get("body", b""))
            try:
                table.admission.check_size(num_body_bytes, table.model)
            except RequestError as error:  # FastAPI lets no other kind of error out of reading a body
                raise HTTPException(413, str(error)) from None
            return message

        is_public = scope["method"] in ("GET", "HEAD") and scope["path"] in PUBLIC_PATHS
        if not is_public:
            try:
                scope["tenant"] = table.admission.tenant(_bearer_token(scope))
            except RequestError as error:
                await error_response(error)(scope, receive, send)
                return
        await app(scope, receive_within_limit, send)

    return middleware


def _bearer_token(scope: Scope) -> str | None:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None
