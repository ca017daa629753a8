"""The model families, by the `model_type` of their config.json."""

from pydantic import ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.model_files import ModelFiles
from tokenbus_worker.layers import Family
from tokenbus_worker.models.llama import Llama
from tokenbus_worker.models.qwen3 import Qwen3

FAMILIES: dict[str, type[Family]] = {"llama": Llama, "qwen3": Qwen3}


def read_family(files: ModelFiles) -> Family:
    raw = files.json("config.json")
    kind = str(raw.get("model_type"))
    if kind not in FAMILIES:
        raise FatalError(f"config.json has the model_type {kind}; supported are {', '.join(FAMILIES)}")
    try:
        return FAMILIES[kind].model_validate(raw)
    except ValidationError as error:
        raise FatalError(f"the config.json of {files.source} cannot be served: {explain(error)}") from None
