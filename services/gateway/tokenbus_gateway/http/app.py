"""The HTTP application: its routes, and the limit on a request's body."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus_common.errors import RequestError
from tokenbus_gateway.http.errors import handle_errors
from tokenbus_gateway.http.openai import add_openai_routes
from tokenbus_gateway.http.status import add_status_routes
from tokenbus_gateway.table import RequestTable


def create_app(table: RequestTable) -> FastAPI:
    app = FastAPI(title="tokenbus", version=version("tokenbus"), docs_url=None, redoc_url=None)  # those pages use a CDN
    handle_errors(app)
    add_openai_routes(app, table)
    add_status_routes(app, table)
    app.add_middleware(_limit_body, table)
    return app


def _limit_body(app: ASGIApp, table: RequestTable) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            try:
                table.check_size(size)
            except RequestError as error:  # FastAPI lets no other kind of error out of reading a body
                raise HTTPException(413, str(error)) from None
            return message

        await app(scope, counting, send)

    return limited
