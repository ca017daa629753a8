"""/v1/models, and the check of the model that a request names."""

import time

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.model.info import PLACEHOLDERS, ModelInfo
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json


def check_model(table: RequestTable, name: str | None) -> None:
    if table.model:
        table.model.adapter_named(name)


def served_name(table: RequestTable, asked: str | None) -> str:
    """For a reply, even one whose adapter has gone meanwhile."""
    model = served_model(table)
    return asked if asked and asked not in PLACEHOLDERS else model.name


def served_model(table: RequestTable) -> ModelInfo:
    if table.model is None:
        raise RequestError("there is no scheduler yet, and it names the model", "unavailable")
    return table.model


def add_routes(app: FastAPI, table: RequestTable) -> None:
    facts = {"object": "model", "created": int(time.time()), "owned_by": "tokenbus"}

    @app.get("/v1/models")
    async def models() -> Json:
        names = ["", *(adapter.name for adapter in served_model(table).adapters)]
        return {"object": "list", "data": [await model(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        card = served_model(table)
        adapter = card.adapter_named(name)
        names = {"id": adapter.name, "parent": card.name} if adapter else {"id": card.name}
        return {**names, **facts, "max_model_len": card.max_total_tokens}
