"""The HTTP application, put together."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import handle_errors
from tokenbus_gateway.http.middleware import guard
from tokenbus_gateway.http.routes import status, tgi, tokenize
from tokenbus_gateway.http.routes.openai import chat, completions, embeddings, models, responses

PAGE = Path(__file__).with_name("page")


def create_app(table: RequestTable, settings: GatewaySettings) -> FastAPI:
    app = FastAPI(title="tokenbus", version=version("tokenbus"), docs_url=None, redoc_url=None)  # those pages use a CDN
    handle_errors(app)
    for face in (completions, chat, responses, embeddings, models, tokenize, status):
        face.add_routes(app, table)
    tgi.add_routes(app, table, settings)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(
            PAGE / "index.html", headers={"Content-Security-Policy": "default-src 'self'; img-src data:"}
        )

    app.mount("/page", StaticFiles(directory=PAGE))
    app.add_middleware(guard, table)
    if settings.allowed_origin:  # outermost, since a browser's preflight has no key
        anything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        app.add_middleware(CORSMiddleware, allow_origins=settings.allowed_origin, **anything)  # type: ignore[arg-type]
    return app
