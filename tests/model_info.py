"""A ModelInfo and a Welcome message for tests that need no model."""

from tokenbus_common.protocol.control import Welcome
from tokenbus_common.protocol.model_info import AdapterInfo, ModelInfo
from tokenbus_common.settings import SharedSettings

MODEL_INFO = ModelInfo(
    name="fake",
    source="fake",
    commit=None,
    fingerprint="0",
    weights_digest="0",
    random_weights=False,
    vocab_size=256,
    eos_token_ids=[0],
    max_input_tokens=199,
    max_total_tokens=200,
)
WELCOME = Welcome(model=MODEL_INFO, settings=SharedSettings())


def with_adapters(**digests):
    adapters = [AdapterInfo(name=name, source=name, commit=None, digest=digest) for name, digest in digests.items()]
    return WELCOME.model_copy(update={"model": MODEL_INFO.model_copy(update={"adapters": adapters})})


def save_adapter(folder, weights=b"weights"):
    """Files that are enough for an AdapterInfo, though a worker could not load them."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder
