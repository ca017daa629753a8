"""Finding the files of LoRA adapters."""

from pathlib import Path

from tokenbus_common.model_files import Adapter
from tokenbus_common.settings import ModelSource

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def adapter_folder(adapter: Adapter, own: ModelSource) -> Path:
    """This host's copy."""
    return Path(adapter.source)
