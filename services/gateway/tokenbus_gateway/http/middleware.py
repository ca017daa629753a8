"""The checks that come before every route: the API key, and the size of the body."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.body import refusing_as_too_large
from tokenbus_gateway.http.errors import error_response
from tokenbus_gateway.http.request_ids import caller_of
from tokenbus_gateway.http.routes.page import PAGE_PATHS
from tokenbus_gateway.size_limit import SizeLimit

# GET and HEAD need no API key here.
PUBLIC_PATHS = {"/live", "/ready", "/health", *PAGE_PATHS}
# The bodies of these may have images.
CHAT_PATHS = {"/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"}


def check_key_and_size(app: ASGIApp, table: RequestTable) -> ASGIApp:
    """Middleware that answers with 401, or else puts the key's tenant in `scope["tenant"]`."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        num_body_bytes = 0

        def check_size(num_bytes: int) -> None:
            with refusing_as_too_large():
                scope["size_limit"].check_whole(num_bytes)

        async def receive_within_limit() -> Message:
            nonlocal num_body_bytes
            if not num_body_bytes:
                scope["size_limit"] = SizeLimit.of(table.catalog, may_be_chat=scope["path"] in CHAT_PATHS)
                check_size(_content_length(headers))
            message = await receive()
            num_body_bytes += len(message.get("body", b""))
            check_size(num_body_bytes)
            return message

        is_public = scope["method"] in ("GET", "HEAD") and scope["path"] in PUBLIC_PATHS
        if not is_public:
            try:
                scope["tenant"] = table.admission.tenant(_api_key(headers))
            except RequestError as error:
                table.record_refusal(error, caller_of(scope))
                await error_response(error, scope["path"])(scope, receive, send)
                return
            scope["log_entry"].tenant = table.metrics.tenant_label(scope["tenant"])
        await app(scope, receive_within_limit, send)

    return middleware


def _content_length(headers: Headers) -> int:
    """The HTTP parser has checked that it is a number. It allows more leading zeros than `int` does."""
    return int(headers.get("content-length", "").strip().lstrip("0") or 0)


def _api_key(headers: Headers) -> str | None:
    """The bearer token, or else the header that many clients of Anthropic's API send."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")
