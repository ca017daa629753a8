"""The config.json that a GGUF file's metadata stands for. What the metadata leaves unsaid is as llama.cpp assumes."""

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json
from tokenbus_common.model.gguf.architectures import ARCHITECTURES
from tokenbus_common.model.gguf.metadata import MAX_CONTEXT_LENGTH, ModelMetadata
from tokenbus_common.model.gguf.reader import QUANTIZED_TYPES, GgufFile

# By field of generation_config.json.
SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "temperature": ("general.sampling.temp", float),
    "top_k": ("general.sampling.top_k", int),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
}


def read_config(file: GgufFile) -> Json:
    file_type = file.get("general.type", str) or "model"
    if file_type != "model":
        raise FatalError(f"{file.path} is no model: its general.type is {file_type[:200]}")
    architecture = file.require("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise FatalError(
            f"{file.path} has the architecture {architecture[:200]}, and GGUF files are served only for "
            f"{', '.join(ARCHITECTURES)}. The transformers fallback needs the model's safetensors files"
        )
    model = ModelMetadata(file, architecture)
    if model.get("pooling_type", int) or model.get("attention.causal", bool) is False:
        raise FatalError(f"{file.path} is an embedding model, and those are served only from safetensors files")
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None:
        raise FatalError(f"{file.path} is no whole model: it has no token_embd.weight")

    config: Json = {
        "vocab_size": embedding.shape[0],
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_heads,
        "max_position_embeddings": model.size("context_length", MAX_CONTEXT_LENGTH),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    if types := {tensor.type_name for tensor in file.tensors.values()}.intersection(QUANTIZED_TYPES):
        config["quantization_config"] = {"quant_method": "gguf", "types": sorted(types)}
    return config | ARCHITECTURES[architecture](model)


def read_generation_config(file: GgufFile) -> Json:
    return {field: file.get(key, kind) for field, (key, kind) in SAMPLING_KEYS.items()}
