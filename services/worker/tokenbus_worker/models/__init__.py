"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable

from transformers import AutoConfig, PreTrainedConfig

from tokenbus_common.errors import FatalError
from tokenbus_common.model_files import ModelFiles
from tokenbus_worker.layers import Decoder
from tokenbus_worker.loader import Loader
from tokenbus_worker.models import llama, qwen3

FAMILIES: dict[str, Callable[[PreTrainedConfig, Loader], Decoder]] = {"llama": llama.build, "qwen3": qwen3.build}


def read_config(files: ModelFiles) -> PreTrainedConfig:
    """transformers fills the family's defaults in, and reads the older spellings."""
    raw = files.json("config.json")
    if raw.get("model_type") not in FAMILIES:
        raise FatalError(f"config.json has the model_type {raw.get('model_type')}; supported are {', '.join(FAMILIES)}")
    if raw.get("quantization_config"):
        raise FatalError("config.json has a quantization_config, and quantized checkpoints are not supported")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # its validators raise several unrelated types
        raise FatalError(f"the config.json of {files.source} is broken: {' '.join(str(error).split())}") from None
    return config


def build_model(config: PreTrainedConfig, loader: Loader) -> Decoder:
    return FAMILIES[config.model_type](config, loader)


def count_weights(config: PreTrainedConfig) -> int:
    """Those of the matrices, which is near enough to refuse a model before loading any of it."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    embeddings = config.vocab_size * (1 if config.tie_word_embeddings else 2)
    return int(
        config.hidden_size * (config.num_hidden_layers * (attention + 3 * config.intermediate_size) + embeddings)
    )
