"""The config.json that a GGUF file's metadata stands for. What the metadata leaves unsaid is as llama.cpp assumes."""

from collections.abc import Callable
from typing import Any, TypeVar

from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.reader import QUANTIZED_TYPES, GgufFile

Json = dict[str, Any]
T = TypeVar("T")

GEMMA3_27B_NUM_LAYERS = 62
# A worker allocates by these sizes before it compares them with the tensors. The limits are far above any model's.
MAX_CONTEXT_LENGTH = 1 << 24
MAX_WIDTH = 1 << 18  # of a layer
MAX_SMALL_SIZE = 1 << 12  # a head's or a convolution's size, or a number of heads or experts
# By field of generation_config.json.
SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "temperature": ("general.sampling.temp", float),
    "top_k": ("general.sampling.top_k", int),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
}


class _Model:
    """A file's settings, by their keys without the architecture's name in front."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file = file
        self._architecture = architecture
        # Multi-token prediction layers follow the decoder's layers, and are not used.
        self.num_layers = self.require("block_count", int) - (self.get("nextn_predict_layers", int) or 0)
        if not 0 < self.num_layers <= len(file.tensors):
            raise FatalError(f"{file.path} is no whole model: {len(file.tensors)} tensors for {self.num_layers} layers")
        self.hidden_size = self.size("embedding_length", MAX_WIDTH)
        self.num_heads = self.size("attention.head_count", min(MAX_SMALL_SIZE, self.hidden_size))
        self.head_dim = self.size("attention.key_length", default=self.hidden_size // self.num_heads)

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.file.get(f"{self._architecture}.{key}", kind)

    def require(self, key: str, kind: type[T]) -> T:
        return self.file.require(f"{self._architecture}.{key}", kind)

    def size(self, key: str, limit: int = MAX_SMALL_SIZE, default: int | None = None) -> int:
        """A number from 1 to `limit`. A file may list it by layer, with 0 for the layers that lack the part."""
        value = self.get(key, object) or default or self.require(key, object)
        sizes = set(value) - {0} if isinstance(value, list) else {value}
        size = sizes.pop() if len(sizes) == 1 else None
        if not isinstance(size, int) or size < 1:
            raise FatalError(f"{self.file.path} cannot be served: its {key} must be one positive number for all layers")
        if size > limit:
            raise FatalError(f"{self.file.path} is broken: its {key} is {size}, and the limit is {limit}")
        return size

    def has_in_any_layer(self, suffix: str) -> bool:
        return any(name.endswith(f".{suffix}") for name in self.file.tensors)

    def layer_types(self, suffix: str, other_type: str) -> list[str]:
        """The layers that have the tensor are of `other_type`."""
        has_tensor = [f"blk.{index}.{suffix}" in self.file.tensors for index in range(self.num_layers)]
        return [other_type if is_other else "full_attention" for is_other in has_tensor]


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
    model = _Model(file, architecture)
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


def _llama_like(model: _Model, model_type: str) -> Json:
    return {
        "model_type": model_type,
        "intermediate_size": model.size("feed_forward_length", MAX_WIDTH),
        "num_key_value_heads": model.size("attention.head_count_kv", default=model.num_heads),
        "head_dim": model.head_dim,
        "rms_norm_eps": model.require("attention.layer_norm_rms_epsilon", float),
        "attention_bias": model.has_in_any_layer("attn_output.bias"),
        "rope_parameters": _rope(model),
    }


def _rope(model: _Model) -> Json:
    rope: Json = {
        "rope_theta": model.get("rope.freq_base", float) or 10000.0,
        "partial_rotary_factor": (model.get("rope.dimension_count", int) or model.head_dim) / model.head_dim,
    }
    original_length = model.get("rope.scaling.original_context_length", int)
    factor = model.get("rope.scaling.factor", float) or model.get("rope.scale_linear", float)
    scaling = model.get("rope.scaling.type", str) or ("linear" if factor else "none")

    if long_factors := model.file.floats("rope_factors_long.weight"):
        return rope | {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": model.file.floats("rope_factors_short.weight"),
            "original_max_position_embeddings": original_length,
            "attention_factor": model.get("rope.scaling.attn_factor", float) or 1.0,
        }
    # Llama 3's scaling is stored as a divisor for every frequency, which is longrope with one list for all lengths.
    divisors = model.file.floats("rope_freqs.weight")
    if divisors and scaling == "none":
        return rope | {"rope_type": "longrope", "long_factor": divisors, "short_factor": divisors, "factor": 1.0}
    if divisors or scaling not in ("none", "linear", "yarn"):
        raise FatalError(f"{model.file.path} cannot be served: its rope.scaling.type is {scaling[:200]}")
    if scaling == "none":
        return rope | {"rope_type": "default"}
    return rope | {
        "rope_type": scaling,
        "factor": factor or 1.0,
        "original_max_position_embeddings": original_length,
        "attention_factor": model.get("rope.scaling.yarn_attn_factor", float),
        "beta_fast": model.get("rope.scaling.yarn_beta_fast", float),
        "beta_slow": model.get("rope.scaling.yarn_beta_slow", float),
    }


def _experts(model: _Model) -> Json:
    return {
        "num_local_experts": model.size("expert_count"),
        "num_experts_per_tok": model.size("expert_used_count"),
        "norm_topk_prob": True,
    }


def _llama(model: _Model) -> Json:
    """Mistral and Mixtral have this architecture too. Their sliding window is not stored."""
    if model.get("expert_count", int):
        return _llama_like(model, "mixtral") | _experts(model)
    return _llama_like(model, "llama") | {"mlp_bias": model.has_in_any_layer("ffn_down.bias")}


def _qwen3_moe(model: _Model) -> Json:
    expert_size = {"moe_intermediate_size": model.size("expert_feed_forward_length", MAX_WIDTH)}
    return _llama_like(model, "qwen3_moe") | _experts(model) | expert_size


def _qwen3_5(model: _Model) -> Json:
    num_value_heads = model.size("ssm.time_step_rank")
    return _llama_like(model, "qwen3_5_text") | {
        "layer_types": model.layer_types("ssm_a", "linear_attention"),
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size", MAX_WIDTH) // num_value_heads,
        "linear_num_key_heads": model.size("ssm.group_count"),
        "linear_num_value_heads": num_value_heads,
    }


def _phi3(model: _Model) -> Json:
    return _llama_like(model, "phi3") | {
        "sliding_window": model.get("attention.sliding_window", int) or None,
        "original_max_position_embeddings": model.get("rope.scaling.original_context_length", int),
    }


def _gemma3(model: _Model) -> Json:
    window = model.get("attention.sliding_window", int) or None
    pattern = model.get("attention.sliding_window_pattern", object) or 6
    # The scale of the attention scores is not stored. Only the 27B model's is not that of its heads' size.
    is_27b = model.num_layers == GEMMA3_27B_NUM_LAYERS
    config = _llama_like(model, "gemma3_text") | {
        "sliding_window": window,
        "rope_local_base_freq": model.get("rope.freq_base_swa", float),
        "query_pre_attn_scalar": model.hidden_size // model.num_heads if is_27b else model.head_dim,
        "final_logit_softcapping": model.get("final_logit_softcapping", float) or None,
    }
    config["rope_parameters"] = {"full_attention": config["rope_parameters"]}
    if window and isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern]
    else:
        config["sliding_window_pattern"] = pattern if window else 1
    return config


def _lfm2(model: _Model) -> Json:
    config = _llama_like(model, "lfm2")
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,  # The stored size is the adjusted one.
        "layer_types": model.layer_types("shortconv.conv.weight", "conv"),
        "conv_L_cache": model.size("shortconv.l_cache"),
        "conv_bias": model.has_in_any_layer("shortconv.conv.bias"),
    }


def _gpt2(model: _Model) -> Json:
    return {
        "model_type": "gpt2",
        "n_positions": model.size("context_length", MAX_CONTEXT_LENGTH),
        "n_inner": model.size("feed_forward_length", MAX_WIDTH),
        "layer_norm_epsilon": model.require("attention.layer_norm_epsilon", float),
    }


# By general.architecture: the settings that are not common to all.
ARCHITECTURES: dict[str, Callable[[_Model], Json]] = {
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "lfm2": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda model: _llama_like(model, "qwen2"),
    "qwen3": lambda model: _llama_like(model, "qwen3"),
    "qwen35": _qwen3_5,
    "qwen3moe": _qwen3_moe,
}
