"""Assembles the HTTP application from its routes, its middleware and the live page."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.errors import add_error_handlers
from tokenbus_gateway.http.middleware import check_key_and_size
from tokenbus_gateway.http.request_ids import REQUEST_ID_HEADERS, identify_and_log
from tokenbus_gateway.http.route import IGNORED_HEADER, route_class
from tokenbus_gateway.http.routes import page, rerank, status, tgi, tokenize
from tokenbus_gateway.http.routes.anthropic import messages
from tokenbus_gateway.http.routes.openai import chat, completions, embeddings, models, responses


class LoggedApp(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """`add_middleware` would leave out the response to an unhandled exception."""
        known_paths = {route.path for route in self.routes if isinstance(route, Route)}
        return identify_and_log(super().build_middleware_stack(), known_paths)


def create_app(table: RequestTable) -> FastAPI:
    settings = table.plan.settings
    # FastAPI's documentation pages are off, because they load scripts from a CDN.
    app = LoggedApp(title="tokenbus", version=version("tokenbus"), docs_url=None, redoc_url=None)
    app.router.route_class = route_class(table)
    add_error_handlers(app)
    for module in (completions, chat, responses, embeddings, rerank, models, messages, tokenize, status, tgi):
        module.add_routes(app, table)
    page.add_routes(app)

    app.add_middleware(check_key_and_size, table)
    if settings.allowed_origin:
        # CORS is added last and so runs first, since a browser's preflight request has no API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Should-Retry", IGNORED_HEADER, *REQUEST_ID_HEADERS],
        )
    return app


def create_monitoring_app(table: RequestTable) -> FastAPI:
    """The application of --metrics-port, which needs no key."""
    app = FastAPI(openapi_url=None)
    add_error_handlers(app)
    status.add_monitoring_routes(app, table)
    return app
