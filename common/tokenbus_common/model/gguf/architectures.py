"""By architecture, the settings of config.json that a GGUF file's metadata stands for."""

from collections.abc import Callable

from gguf import ExpertGatingFuncType

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json
from tokenbus_common.model.gguf.metadata import MAX_CONTEXT_LENGTH, MAX_WIDTH, ModelMetadata

GEMMA3_27B_NUM_LAYERS = 62
DEEPSEEK_LOG_MULTIPLIER_UNIT = 0.1  # The converter stores mscale_all_dim times this.


def _llama_like(model: ModelMetadata, model_type: str, layers: list[int] | None = None) -> Json:
    """Where the layers differ in their sizes, those of `layers` count."""
    expert_size = model.optional_size("expert_feed_forward_length", MAX_WIDTH)  # Some files have no other size.
    return {
        "model_type": model_type,
        "intermediate_size": model.size("feed_forward_length", MAX_WIDTH, default=expert_size, layers=layers),
        "num_key_value_heads": model.size("attention.head_count_kv", default=model.num_heads, layers=layers),
        "head_dim": model.head_dim,
        "rms_norm_eps": model.require("attention.layer_norm_rms_epsilon", float),
        "attention_bias": model.has_in_any_layer("attn_output.bias"),
        "rope_parameters": _rope(model),
    }


def _rope(model: ModelMetadata) -> Json:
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


def _experts(model: ModelMetadata) -> Json:
    return {
        "num_local_experts": model.size("expert_count"),
        "num_experts_per_tok": model.size("expert_used_count"),
        "norm_topk_prob": True,
    }


def _llama(model: ModelMetadata) -> Json:
    """Mistral and Mixtral have this architecture too. Their sliding window is not stored."""
    if model.get("expert_count", int):
        return _llama_like(model, "mixtral") | _experts(model)
    return _llama_like(model, "llama") | {"mlp_bias": model.has_in_any_layer("ffn_down.bias")}


def _experts_with_own_size(model: ModelMetadata) -> Json:
    return _experts(model) | {"moe_intermediate_size": model.size("expert_feed_forward_length", MAX_WIDTH)}


def _grouped_experts(model: ModelMetadata) -> Json:
    if model.get("expert_gating_func", int) != ExpertGatingFuncType.SIGMOID:
        raise FatalError(f"{model.file.path} cannot be served: its expert_gating_func is not the sigmoid")
    return _experts_with_own_size(model) | {
        "n_routed_experts": model.size("expert_count"),
        "n_shared_experts": model.optional_size("expert_shared_count"),
        "n_group": model.size("expert_group_count", default=1),
        "topk_group": model.size("expert_group_used_count", default=1),
        "first_k_dense_replace": model.optional_size("leading_dense_block_count"),
        "routed_scaling_factor": model.get("expert_weights_scale", float) or 1.0,
        "norm_topk_prob": bool(model.get("expert_weights_norm", bool)),
    }


def _qwen3_moe(model: ModelMetadata) -> Json:
    return _llama_like(model, "qwen3_moe") | _experts_with_own_size(model)


def _glm4_moe(model: ModelMetadata) -> Json:
    return (
        _llama_like(model, "glm4_moe")
        | _grouped_experts(model)
        | {
            "use_qk_norm": model.has_in_any_layer("attn_q_norm.weight"),
            "attention_bias": model.has_in_any_layer("attn_q.bias"),
        }
    )


def _deepseek(model: ModelMetadata) -> Json:
    """Older files state a head's sizes under the usual keys, and newer ones the latent's."""
    rope_dim = model.size("rope.dimension_count")
    mscale = (model.get("rope.scaling.yarn_log_multiplier", float) or 0) / DEEPSEEK_LOG_MULTIPLIER_UNIT
    config = _llama_like(model, "deepseek_v3") | _grouped_experts(model)
    config["rope_parameters"] |= {"partial_rotary_factor": 1, "mscale": mscale, "mscale_all_dim": mscale}
    return config | {
        "q_lora_rank": model.optional_size("attention.q_lora_rank") or None,
        "kv_lora_rank": model.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": model.size("attention.key_length_mla", default=model.head_dim) - rope_dim,
        "v_head_dim": model.optional_size("attention.value_length_mla") or model.size("attention.value_length"),
    }


def _gpt_oss(model: ModelMetadata) -> Json:
    config = _llama_like(model, "gpt_oss") | _experts(model)
    config["rope_parameters"]["truncate"] = False  # as in the published models; a file cannot say
    return config | {"sliding_window": model.size("attention.sliding_window", MAX_CONTEXT_LENGTH)}


def _granite(model: ModelMetadata) -> Json:
    config = _llama_like(model, "granite") | {
        "mlp_bias": model.has_in_any_layer("ffn_down.bias"),
        "embedding_multiplier": model.get("embedding_scale", float) or 1.0,
        "residual_multiplier": model.get("residual_scale", float) or 1.0,
        "attention_multiplier": model.get("attention.scale", float) or model.head_dim**-0.5,
        "logits_scaling": model.get("logit_scale", float) or 1.0,
    }
    if not model.get("expert_count", int):
        return config
    shared_size = model.optional_size("expert_shared_feed_forward_length", MAX_WIDTH)
    return config | _experts(model) | {"model_type": "granitemoeshared", "shared_intermediate_size": shared_size}


def _granite_hybrid(model: ModelMetadata) -> Json:
    num_heads = model.size("ssm.time_step_rank")
    config = {"num_local_experts": 0} | _granite(model)
    return config | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": model.size(
            "expert_shared_feed_forward_length", MAX_WIDTH, default=config["intermediate_size"]
        ),
        "layer_types": model.layer_types("ssm_a", "linear_attention"),
        "position_embedding_type": "nope" if model.get("rope.scaling.finetuned", bool) is False else "rope",
        "mamba_n_heads": num_heads,
        "mamba_n_groups": model.size("ssm.group_count"),
        "mamba_d_head": model.size("ssm.inner_size", MAX_WIDTH) // num_heads,
        "mamba_d_state": model.size("ssm.state_size"),
        "mamba_d_conv": model.size("ssm.conv_kernel"),
        "mamba_conv_bias": model.has_in_any_layer("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has_in_any_layer("ssm_in.bias"),
    }


def _mistral3(model: ModelMetadata) -> Json:
    config = _llama_like(model, "ministral3")
    config["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": model.get("rope.scaling.yarn_log_multiplier", float),
        "llama_4_scaling_beta": model.get("attention.temperature_scale", float) or 0.0,
    }
    return config


def _qwen3_5_moe(model: ModelMetadata) -> Json:
    return (
        _qwen3_5(model)
        | _experts_with_own_size(model)
        | {
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": model.size("expert_shared_feed_forward_length", MAX_WIDTH),
        }
    )


def _qwen3_5(model: ModelMetadata) -> Json:
    num_value_heads = model.size("ssm.time_step_rank")
    return _llama_like(model, "qwen3_5_text") | {
        "layer_types": model.layer_types("ssm_a", "linear_attention"),
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size", MAX_WIDTH) // num_value_heads,
        "linear_num_key_heads": model.size("ssm.group_count"),
        "linear_num_value_heads": num_value_heads,
    }


def _phi3(model: ModelMetadata) -> Json:
    return _llama_like(model, "phi3") | {
        "sliding_window": model.get("attention.sliding_window", int) or None,
        "original_max_position_embeddings": model.get("rope.scaling.original_context_length", int),
    }


def _gemma3(model: ModelMetadata) -> Json:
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


def _gemma4(model: ModelMetadata) -> Json:
    is_sliding = model.require("attention.sliding_window_pattern", list)
    full_layers = [layer_idx for layer_idx, is_local in enumerate(is_sliding) if not is_local]
    first_sliding_layer = [layer_idx for layer_idx, is_local in enumerate(is_sliding) if is_local][:1]
    config = _llama_like(model, "gemma4_text", layers=first_sliding_layer)
    last_mlp_size = model.size("feed_forward_length", MAX_WIDTH, layers=[model.num_layers - 1])
    num_experts = model.optional_size("expert_count")
    # The file divides the frequencies that do not turn by a huge number, and the others by 1.
    divisors = model.file.floats("rope_freqs.weight") or [1.0]
    global_rope = {
        "rope_type": "proportional",
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "partial_rotary_factor": divisors.count(1.0) / len(divisors),
    }
    config |= {
        "layer_types": ["sliding_attention" if is_local else "full_attention" for is_local in is_sliding],
        "sliding_window": model.size("attention.sliding_window", MAX_CONTEXT_LENGTH),
        "rope_parameters": {"full_attention": global_rope},
        "rope_local_base_freq": model.get("rope.freq_base_swa", float),
        "head_dim": model.size("attention.key_length_swa"),
        "global_head_dim": model.head_dim,
        "num_global_key_value_heads": model.size("attention.head_count_kv", layers=full_layers),
        "attention_k_eq_v": not any(
            f"blk.{layer_idx}.attn_v.weight" in model.file.tensors for layer_idx in full_layers
        ),
        "num_kv_shared_layers": model.optional_size("attention.shared_kv_layers"),
        "use_double_wide_mlp": last_mlp_size != config["intermediate_size"],
        "vocab_size_per_layer_input": model.file.tensors["token_embd.weight"].shape[0],
        "hidden_size_per_layer_input": model.optional_size("embedding_length_per_layer_input"),
        "final_logit_softcapping": model.get("final_logit_softcapping", float) or None,
    }
    if not num_experts:
        return config
    experts = {"enable_moe_block": True, "num_experts": num_experts, "top_k_experts": model.size("expert_used_count")}
    return config | _experts_with_own_size(model) | experts


def _lfm2(model: ModelMetadata) -> Json:
    config = _llama_like(model, "lfm2")
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,  # The stored size is the adjusted one.
        "layer_types": model.layer_types("shortconv.conv.weight", "conv"),
        "conv_L_cache": model.size("shortconv.l_cache"),
        "conv_bias": model.has_in_any_layer("shortconv.conv.bias"),
    }


def _gpt2(model: ModelMetadata) -> Json:
    return {
        "model_type": "gpt2",
        "n_positions": model.size("context_length", MAX_CONTEXT_LENGTH),
        "n_inner": model.size("feed_forward_length", MAX_WIDTH),
        "layer_norm_epsilon": model.require("attention.layer_norm_epsilon", float),
    }


# By general.architecture: the settings that are not common to all.
ARCHITECTURES: dict[str, Callable[[ModelMetadata], Json]] = {
    "deepseek2": _deepseek,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda model: _llama_like(model, "qwen2"),
    "qwen3": lambda model: _llama_like(model, "qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": lambda model: _llama_like(model, "smollm3"),
}
