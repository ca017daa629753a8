"""/v1/models."""

import time

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_gateway.catalog import ServedModel
from tokenbus_gateway.core import RequestTable


def add_routes(app: FastAPI, table: RequestTable) -> None:
    common_fields = {"object": "model", "created": int(time.time()), "owned_by": "tokenbus"}

    def model_entry(model: ServedModel, name: str | None) -> Json:
        """The entry of the adapter with this name, or else of the model. A model that is down is listed too."""
        if model.name is None:
            raise RequestError("there is no scheduler yet, and it names the model", "unavailable")
        names = {"id": name, "parent": model.name} if name in model.adapter_names else {"id": model.name}
        limits = {"max_model_len": model.info.max_total_tokens} if model.info else {}
        takes_images = model.info is not None and model.info.max_images > 0
        modalities = ["text", "image"] if takes_images else ["text"]
        return {**names, **common_fields, **limits, "input_modalities": modalities}

    @app.get("/v1/models")
    async def models() -> Json:
        entries = [model_entry(model, name) for model in table.catalog.models for name in (None, *model.adapter_names)]
        return {"object": "list", "data": entries}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_entry(table.catalog.find(name), name)
