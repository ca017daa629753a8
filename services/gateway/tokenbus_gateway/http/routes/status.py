"""The routes that report the server's state: /health, /status and /metrics."""

import os
import socket

from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.control import MemberInfo
from tokenbus_gateway.core import RequestTable


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 when a request would be served, else 503."""
        if table.admission.draining:
            raise RequestError("the server is shutting down", "draining")
        if table.missing:
            raise RequestError(f"there is no {table.missing[0]}", "unavailable")
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> JSONResponse:
        """The members that are ready, and their load."""
        members = table.cluster.members
        if not members:  # without a scheduler, a gateway knows only of itself
            members = [MemberInfo(role="gateway", id=table.id, host=socket.gethostname(), pid=os.getpid())]
        num_waiting = table.cluster.waiting + len(table.unsent)
        cluster = table.cluster.model_copy(update={"members": members, "waiting": num_waiting})
        return JSONResponse(cluster.model_dump(exclude={"type"}, exclude_none=True))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(table.metrics.render(table.cluster, len(table.requests)), media_type=CONTENT_TYPE_LATEST)
