"""/v1/models, and the check of the model that a request names."""

import time

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.model_info import PLACEHOLDERS, ModelInfo
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json


def check_model(table: RequestTable, name: str | None) -> None:
    """Raises RequestError for a name that is neither the model's nor an adapter's, once the model is known."""
    if table.model:
        table.model.adapter_named(name)


def served_name(table: RequestTable, requested_name: str | None) -> str:
    """The model name for a response. The name is not looked up, since an adapter may have gone in the meantime."""
    model = served_model(table)
    if requested_name and requested_name not in PLACEHOLDERS:
        return requested_name
    return model.name


def served_model(table: RequestTable) -> ModelInfo:
    if table.model is None:
        raise RequestError("there is no scheduler yet, and it names the model", "unavailable")
    return table.model


def add_routes(app: FastAPI, table: RequestTable) -> None:
    common_fields = {"object": "model", "created": int(time.time()), "owned_by": "tokenbus"}

    def model_entry(name: str | None) -> Json:
        base_model = served_model(table)
        adapter = base_model.adapter_named(name)
        names = {"id": adapter.name, "parent": base_model.name} if adapter else {"id": base_model.name}
        return {**names, **common_fields, "max_model_len": base_model.max_total_tokens}

    @app.get("/v1/models")
    async def models() -> Json:
        adapter_entries = [model_entry(adapter.name) for adapter in served_model(table).adapters]
        return {"object": "list", "data": [model_entry(None), *adapter_entries]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_entry(name)
