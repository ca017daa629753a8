"""The routes that report the server's state: /health, /status and /metrics."""

from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenbus_common.errors import RequestError
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.status import status_report, total_status


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.get("/health")
    async def health(model: str | None = None) -> dict[str, str]:
        """200 when a request would be served, by this model or else by any, and otherwise 503."""
        if table.admission.draining:
            raise RequestError("the server is shutting down", "draining")
        try:
            models = [table.catalog.find(model)] if model else table.catalog.models
        except RequestError:  # This route needs no key, so its errors list no models and name no causes.
            raise RequestError("there is no such model", "unknown_model") from None
        if not any(each.upstream.is_serving for each in models):
            raise RequestError(f"there is no {(models[0].upstream.missing or ['worker'])[0]}", "unavailable")
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> JSONResponse:
        """The members that are ready and their load, in all and by model, and what is wrong with the config file."""
        return JSONResponse(status_report(table))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = table.metrics.render(total_status(table.catalog.upstreams), len(table.requests))
        return Response(text, media_type=CONTENT_TYPE_LATEST)
