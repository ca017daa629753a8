"""/v1/models, and the check of the model that a request names."""

import time

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.model_files import ModelCard
from tokenbus_gateway.http.reply import Json
from tokenbus_gateway.table import RequestTable

PLACEHOLDERS = ("tgi", "dummy")  # what programs for TGI, and huggingface_hub's client, send for "the served one"


def check_model(table: RequestTable, name: str | None) -> None:
    if name and table.model and name != table.model.name and name not in PLACEHOLDERS:
        raise RequestError(f"there is no model {name[:200]}; this server has {table.model.name}", "unknown_model")


def served_model(table: RequestTable) -> ModelCard:
    if table.model is None:
        raise RequestError("there is no scheduler yet, and it names the model", "unavailable")
    return table.model


def add_routes(app: FastAPI, table: RequestTable) -> None:
    facts = {"object": "model", "created": int(time.time()), "owned_by": "tokenbus"}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model("")]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(table, name)
        card = served_model(table)
        return {"id": card.name, **facts, "max_model_len": card.max_total_tokens}
