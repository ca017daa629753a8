"""The routes that report the server's state: /live, /ready, /health, /status and /metrics."""

import time

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenbus_common.errors import RequestError
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.status import render_metrics, status_report


def add_routes(app: FastAPI, table: RequestTable) -> None:
    add_monitoring_routes(app, table)

    @app.get("/status")
    async def status(request: Request) -> JSONResponse:
        """The members that are ready and their load, in all and by model, and what is wrong with the config file."""
        return JSONResponse(status_report(table, request.scope["tenant"]))


def add_monitoring_routes(app: FastAPI, table: RequestTable) -> None:
    """The routes that --metrics-port has too."""

    @app.get("/live")
    async def live() -> dict[str, str]:
        """200 whenever the gateway answers at all."""
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        """200 when a request would be served or held through a recovery, and otherwise 503."""
        table.admission.check_not_draining()
        is_recovering = time.monotonic() - table.last_serving_time <= table.plan.settings.recovery_timeout
        if not table.catalog.is_serving and not is_recovering:
            raise RequestError("no model is serving", "unavailable")
        return {"status": "ok"}

    @app.get("/health")
    async def health(model: str | None = None) -> dict[str, str]:
        """200 when a request would be served, by this model or else by any, and otherwise 503."""
        table.admission.check_not_draining()
        try:
            models = [table.catalog.find(model)] if model else table.catalog.models
        except RequestError:  # This route needs no key, so its errors list no models and name no causes.
            raise RequestError("there is no such model", "unknown_model") from None
        if not any(each.upstream.is_serving for each in models):
            missing_roles = models[0].upstream.missing
            role = missing_roles[0] if missing_roles else "worker"  # With no role missing, its workers are draining.
            raise RequestError(f"there is no {role}", "unavailable")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        tenant = request.scope.get("tenant", "")  # --metrics-port has no keys.
        return Response(render_metrics(table, tenant), media_type=CONTENT_TYPE_LATEST)
