"""Saving a tiny model as a GGUF file with gguf's writer, in the names and layouts of llama.cpp's converter."""

import json
import re
from dataclasses import dataclass, field

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.gguf_blocks import dequantize, random_rows
from tests.models import FAMILY_SETTINGS, SHORT_YARN, save_tiny_model
from tokenbus_common.model.vocabulary import STAND_IN_TEMPLATE

ARCHITECTURES = {
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "ministral3": "mistral3",
    "qwen3_5_moe_text": "qwen35moe",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
# The families that GGUF files are served for, with replacements for the settings that a file has no room for.
STORABLE_SETTINGS = {
    "deepseek_v3": {"rope_parameters": SHORT_YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}},
    "gemma3_text": {"query_pre_attn_scalar": 24},
    "gemma4_text": {},
    "glm4_moe": {},
    "gpt_oss": {"rope_parameters": SHORT_YARN | {"truncate": False}},
    "granite": {},
    "granitemoe": {},
    "granitemoehybrid": {},
    "granitemoeshared": {},
    "ministral3": {},
    "qwen3_5_moe_text": {"linear_num_value_heads": 6},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "lfm2": {},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "phi3": {"head_dim": 12, "partial_rotary_factor": 0.5, "sliding_window": 40},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3_5_text": {"linear_num_value_heads": 6},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
}
# By key, the names that transformers' configs have for a setting.
FURTHER_SETTINGS = {
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.value_length_mla": "v_head_dim",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_intermediate_size shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.group_count": "mamba_n_groups",
    "ssm.state_size": "mamba_d_state",
    "ssm.time_step_rank": "mamba_n_heads",
}
ROPE_SETTINGS = {
    "attention.temperature_scale": "llama_4_scaling_beta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.type": "rope_type",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
# Every matrix's rows then hold whole super-blocks.
SIZES_WITH_WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "moe_intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 64,
    "initializer_range": 0.05,
}


@dataclass
class Contents:
    metadata: dict
    tensors: dict = field(default_factory=dict)  # numpy arrays, by name
    types: dict = field(default_factory=dict)  # for the tensors that are held as raw bytes

    def write(self, path, **writer_options):
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"], **writer_options)
        for key, value in self.metadata.items():
            if value is not None and key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            raw_type = gguf.GGMLQuantizationType[self.types[name]] if name in self.types else None
            writer.add_tensor(name, values, raw_dtype=raw_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def with_random_blocks(self, type_names):
        """Every matrix of a linear layer is replaced, taking the types in turn."""
        changed = Contents(self.metadata, dict(self.tensors))
        matrices = [name for name, values in self.tensors.items() if values.ndim > 1 and values.shape[-1] % 256 == 0]
        for index, name in enumerate(name for name in matrices if "ffn_gate_inp" not in name):
            changed.types[name] = type_names[index % len(type_names)]
            changed.tensors[name] = random_rows(changed.types[name], *self.tensors[name].shape, seed=index)
        return changed

    def dequantized(self):
        widened = {name: dequantize(type_name, self.tensors[name]) for name, type_name in self.types.items()}
        return Contents(self.metadata, self.tensors | widened)


def save_storable_model(folder, family="llama", **settings):
    return save_tiny_model(folder, family, **FAMILY_SETTINGS[family] | STORABLE_SETTINGS[family] | settings)


def convert(folder):
    """The contents of an F32 file."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.allow_global_per_layer_attribute_access = True
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    tensors = _convert_tensors(load_file(folder / "model.safetensors"), config, architecture)
    settings = {f"{architecture}.{key}": value for key, value in _settings(config, tensors).items()}
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    vocabulary = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.chat_template": STAND_IN_TEMPLATE,
    }
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    return Contents({"general.architecture": architecture, **settings, **vocabulary}, arrays)


def _settings(config, tensors):
    def get(*names):
        return next((getattr(config, name) for name in names if hasattr(config, name)), None)

    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return settings | {"feed_forward_length": 4 * config.hidden_size, "attention.layer_norm_epsilon": 1e-5}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings |= {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps", "norm_eps"),
        "attention.sliding_window": get("sliding_window"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
        "expert_count": get("num_experts", "num_local_experts"),
        "expert_used_count": get("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": get("moe_intermediate_size"),
        "final_logit_softcapping": get("final_logit_softcapping"),
    }
    settings |= {key: get(*names.split()) for key, names in FURTHER_SETTINGS.items()}
    settings |= {key: rope.get(name) for key, name in ROPE_SETTINGS.items() if rope["rope_type"] == "yarn"}
    if hasattr(config, "n_group"):
        settings["expert_gating_func"] = int(gguf.ExpertGatingFuncType.SIGMOID)
    if config.model_type == "deepseek_v3":
        settings["attention.key_length_mla"] = config.qk_head_dim
        settings["rope.scaling.yarn_log_multiplier"] /= 10
    if config.model_type == "granitemoehybrid":
        settings["ssm.inner_size"] = config.mamba_n_heads * config.mamba_d_head
        settings["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    if config.model_type == "gemma4_text":
        layers = [config.per_layer_config[layer_idx] for layer_idx in range(config.num_hidden_layers)]
        settings["attention.key_length"] = layers[-1].head_dim
        settings["attention.key_length_swa"] = layers[0].head_dim
        settings["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        settings["feed_forward_length"] = [len(tensors[f"blk.{idx}.ffn_up.weight"]) for idx in range(len(layers))]
        tensors["rope_freqs.weight"] = torch.where(
            torch.arange(layers[-1].head_dim // 2) < layers[-1].head_dim // 8, 1, 1e30
        )
    if config.model_type in ("gemma3_text", "gemma4_text"):
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if config.model_type == "lfm2":
        settings["attention.head_count_kv"] = [config.num_key_value_heads * (t != "conv") for t in config.layer_types]
        settings["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
        settings["shortconv.l_cache"] = config.conv_L_cache
    if config.model_type.startswith("qwen3_5"):
        settings["ssm.conv_kernel"] = config.linear_conv_kernel_dim
        settings["ssm.state_size"] = config.linear_key_head_dim
        settings["ssm.group_count"] = config.linear_num_key_heads
        settings["ssm.time_step_rank"] = config.linear_num_value_heads
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    return settings


def _convert_tensors(state_dict, config, architecture):
    architecture_id = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(architecture_id, config.num_hidden_layers)
    tensors = {}
    for name, tensor in sorted(state_dict.items()):
        tensor = _change(name, tensor.float(), config, architecture)
        if parts := _split(name, tensor, config):
            layer_idx = name.split(".")[2]
            tensors |= {f"blk.{layer_idx}.{kind}": part for kind, part in parts.items()}
            continue
        known_name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        stored_name = names.get_name(re.sub(r"experts\.\d+", "experts", known_name), try_suffixes=(".weight", ".bias"))
        if name.endswith(("sinks", "layer_scalar", "_proj")):
            stored_name += ".weight"
        if re.search(r"\.experts\.\d", name):
            tensor = torch.cat([tensors.get(stored_name, torch.empty(0)), tensor[None]])
        tensors[stored_name] = tensor
    return tensors


def _split(name, tensor, config):
    """By their names within a layer, the tensors that the converter makes of one that it does more than rename."""
    if name.endswith("kv_b_proj.weight"):
        by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    if name.endswith("input_linear.weight"):
        kind = "shexp" if "shared_mlp" in name else "exps"
        return dict(zip([f"ffn_gate_{kind}.weight", f"ffn_up_{kind}.weight"], tensor.chunk(2, dim=-2), strict=True))
    if config.model_type == "gpt_oss" and ".experts." in name:
        suffix, stack = ("bias", tensor) if name.endswith("bias") else ("weight", tensor.mT)
        if "down_proj" in name:
            return {f"ffn_down_exps.{suffix}": stack}
        return {f"ffn_gate_exps.{suffix}": stack[:, 0::2], f"ffn_up_exps.{suffix}": stack[:, 1::2]}
    if name.endswith("scale"):
        return {"ffn_down_exps.scale" if "per_expert" in name else "ffn_gate_inp.scale": tensor}
    return {}


def _change(name, tensor, config, architecture):
    def interleave(values, *sizes):
        """Swaps the last two of the sizes into which the rows are divided."""
        return values.unflatten(0, (*sizes, -1)).transpose(len(sizes) - 2, len(sizes) - 1).reshape(values.shape)

    if "conv" in name and tensor.dim() == 3:
        tensor = tensor.squeeze(1)
    if name.endswith("mamba.A_log"):
        return -tensor.exp()[:, None]
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        return tensor.T
    if architecture.startswith(("llama", "granite", "mistral3", "smollm3")) and re.search(r"[qk]_proj", name):
        return interleave(tensor, len(tensor) // config.head_dim, 2, config.head_dim // 2)
    if ".linear_attn." in name and ".norm." not in name:
        heads = (config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads)
        if "out_proj" in name:
            return interleave(tensor.T, *heads).T
        qk_size = 2 * heads[0] * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
        tensor = torch.cat([tensor[:qk_size], interleave(tensor[qk_size:], *heads)])
        return -tensor.exp() if name.endswith("A_log") else tensor
    if (
        architecture in ("gemma3", "qwen35", "qwen35moe")
        and name.endswith("norm.weight")
        and ".linear_attn." not in name
    ):
        return tensor + 1
    return tensor
