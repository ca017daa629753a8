"""What the stand-in GPU serves: real models' shapes, with few layers, under the settings that change their kernels."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

from benchmarks import model_shapes as shapes
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer

LORA_RANK = 16
EOS_TOKEN_ID = 2

GRANITE4_H_MICRO = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "shared_intermediate_size": 8192,
    "num_local_experts": 0,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "mamba_n_heads": 64,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "max_position_embeddings": 131072,
}
GEMMA3_4B = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
}
GEMMA3_TOWER = {
    "model_type": "siglip_vision_model",
    "num_hidden_layers": 1,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
QWEN3_VL_8B_TOWER = {
    "depth": 1,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "out_hidden_size": 4096,
    "deepstack_visual_indexes": [0],
}
PIXELS_PER_TOKEN_SIDE = 32  # of Qwen's images
BERT_BASE = {"model_type": "bert", "vocab_size": 30522, "max_position_embeddings": 512}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ_ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
# Every matrix that is not fused with another may have a type of its own.
GGUF_TYPES = {"embed_tokens": "Q4_K", "lm_head": "Q6_K", "o_proj": "Q5_K", "down_proj": "Q3_K", "_proj": "IQ4_XS"}
FP8_CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True},
            "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
        }
    },
}


@dataclass(frozen=True)
class Vision:
    model_type: str
    tower_config: dict
    processor_settings: dict
    grids: list[tuple[int, int]]  # of the images that are served, as rows and columns of tokens


@dataclass(frozen=True)
class Case:
    config: dict  # of the text model
    settings: dict = field(default_factory=dict)  # of the worker
    limits: dict = field(default_factory=dict)  # of the scheduler
    draft_config: dict | None = None
    gguf_types: dict[str, str] | None = None  # of the matrices whose names contain these keys
    has_adapter: bool = False
    max_loras: int | None = None
    is_embedding_model: bool = False
    vision: Vision | None = None

    @property
    def needs_tensor_cores(self):
        """Tensor cores would round float32."""
        return self.settings.get("dtype") != "float32"

    def write_files(self, folder):
        """Returns the scheduler's flags, and the worker's that name files. The weights are left out."""
        model_flags = dict(self.limits)
        worker_flags = {}
        if self.vision:
            _write_vision_files(folder, self.config, self.vision)
        else:
            _write_json(folder / "config.json", self.config)
        if self.draft_config:
            _write_json(folder / "draft" / "config.json", self.draft_config)
            worker_flags["draft_model"] = str(folder / "draft")
        if self.has_adapter:
            _write_adapter(folder / "adapter", self.config)
            model_flags["lora_adapters"] = f"tuned={folder / 'adapter'}"
            model_flags["max_loras"] = self.max_loras
        if self.is_embedding_model:
            _write_embedding_files(folder)
        else:
            model_flags["load_format"] = "random"
        return model_flags, worker_flags


def _write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _write_adapter(folder, config):
    _write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": LORA_RANK})
    hidden_size = config["hidden_size"]
    q_size = config["num_attention_heads"] * config["head_dim"]
    sizes = {
        "self_attn.q_proj": (q_size, hidden_size),
        "self_attn.o_proj": (hidden_size, q_size),
        "mlp.down_proj": (hidden_size, config["intermediate_size"]),
    }
    tensors = {}
    for name, (out_features, in_features) in sizes.items():
        tensors[f"base_model.model.model.layers.0.{name}.lora_A.weight"] = torch.zeros(LORA_RANK, in_features)
        tensors[f"base_model.model.model.layers.0.{name}.lora_B.weight"] = torch.zeros(out_features, LORA_RANK)
    save_file(tensors, folder / "adapter_model.safetensors")


def _write_vision_files(folder, text_config, vision):
    config = {"model_type": vision.model_type, "text_config": text_config, "vision_config": vision.tower_config}
    _write_json(folder / "config.json", config)
    _write_json(folder / "preprocessor_config.json", vision.processor_settings)
    save_file({"placeholder": torch.zeros(1)}, folder / "model.safetensors")


def _write_embedding_files(folder):
    _write_json(folder / "modules.json", [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pooling"}])
    _write_json(folder / "pooling" / "config.json", {"pooling_mode_cls_token": True})
    save_file({"placeholder": torch.zeros(1)}, folder / "model.safetensors")
    read_tokenizer(ModelFiles(str(folder), None)).save(str(folder / "tokenizer.json"))


def with_layers(config, *layer_types, **changes):
    """One layer of each of these types, or a single layer."""
    layers = {"layer_types": list(layer_types)} if layer_types else {}
    return config | {"num_hidden_layers": max(1, len(layer_types))} | layers | changes


LLAMA = with_layers(shapes.LLAMA_8B)
QWEN3 = with_layers(shapes.QWEN3_06B)
QWEN3_MOE = with_layers(shapes.QWEN3_30B_A3B)
QWEN3_FP8 = with_layers(shapes.QWEN3_32B_FP8)
GPT_OSS = with_layers(shapes.GPT_OSS_20B, "sliding_attention", "full_attention")
QWEN3_5 = with_layers(shapes.QWEN3_5_27B, "linear_attention", "full_attention")
DEEPSEEK = with_layers(shapes.DEEPSEEK_V3, num_hidden_layers=2, first_k_dense_replace=1)
GRANITE = with_layers(GRANITE4_H_MICRO, "mamba", "attention")
GEMMA3 = with_layers(GEMMA3_4B, "sliding_attention", "full_attention")
GEMMA3_VISION = Vision("gemma3", GEMMA3_TOWER, {"size": {"height": 896, "width": 896}}, grids=[(16, 16)] * 3)
QWEN3_VL = with_layers(shapes.QWEN3_8B, model_type="qwen3_vl_text")
QWEN3_VL_VISION = Vision(
    "qwen3_vl",
    QWEN3_VL_8B_TOWER,
    {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 2048**2}},
    grids=[(8, 8), (5, 13), (9, 15), (16, 16), (15, 20), (23, 40), (34, 60)],
)
DETERMINISTIC = {"deterministic": True}
EAGER = {"cuda_graphs": "0"}

CASES = {
    "llama": Case(LLAMA | {"eos_token_id": EOS_TOKEN_ID}),  # A model with an EOS token takes grammars.
    "llama-eager": Case(LLAMA, EAGER),
    "llama-deterministic": Case(LLAMA, DETERMINISTIC | EAGER),
    "llama-fp8": Case(LLAMA | {"quantization_config": FP8_CHANNELS}, {"kv_cache_dtype": "fp8"}),
    "llama-awq": Case(LLAMA | {"quantization_config": AWQ}, {"dtype": "float16"} | EAGER),
    "llama-gptq": Case(LLAMA | {"quantization_config": GPTQ_ACT_ORDER}, {"dtype": "float16"} | EAGER),
    "llama-nvfp4": Case(LLAMA | {"quantization_config": NVFP4}, EAGER),
    "llama-gguf": Case(LLAMA, EAGER, gguf_types=GGUF_TYPES),
    "llama-adapter": Case(LLAMA, EAGER, has_adapter=True),
    "llama-adapter-slots": Case(LLAMA, EAGER, has_adapter=True, max_loras=2),
    "qwen3-int8": Case(QWEN3, {"quantize": "int8", "kv_cache_dtype": "int8"} | EAGER),
    "qwen3-float32": Case(QWEN3, {"dtype": "float32"} | EAGER),
    "qwen3-float32-fp8-cache": Case(QWEN3, {"dtype": "float32", "kv_cache_dtype": "fp8"} | EAGER),
    "qwen3-ngram": Case(QWEN3 | {"eos_token_id": EOS_TOKEN_ID}, {"speculate": 4}),
    "qwen3-draft-model": Case(with_layers(shapes.QWEN3_8B), {"speculate": 4} | DETERMINISTIC, draft_config=QWEN3),
    "qwen3-odd-limits": Case(
        QWEN3,
        {"speculate": 7, "quantize": "int8"} | EAGER,
        limits={"max_batch_size": 13, "max_batch_tokens": 1000},
        draft_config=QWEN3,
    ),
    "qwen3-fp8": Case(QWEN3_FP8, EAGER),
    "qwen3-fp8-deterministic": Case(QWEN3_FP8, DETERMINISTIC),
    "qwen3-moe": Case(QWEN3_MOE),
    "qwen3-moe-deterministic": Case(QWEN3_MOE, DETERMINISTIC | EAGER),
    "qwen3-moe-awq": Case(QWEN3_MOE | {"quantization_config": AWQ}, EAGER),
    "qwen3-moe-gguf": Case(QWEN3_MOE, EAGER, gguf_types={"down_proj": "Q6_K", "experts": "Q4_K", "_proj": "Q8_0"}),
    "gpt-oss": Case(GPT_OSS),
    "gpt-oss-eager": Case(GPT_OSS, EAGER),
    "deepseek": Case(DEEPSEEK),
    "deepseek-deterministic": Case(DEEPSEEK, DETERMINISTIC | EAGER | {"kv_cache_dtype": "fp8"}),
    "gemma4": Case(with_layers(shapes.GEMMA4_26B_A4B, "sliding_attention", "full_attention")),
    "gemma3-images": Case(GEMMA3, EAGER, vision=GEMMA3_VISION),
    "gemma3-images-deterministic": Case(GEMMA3, DETERMINISTIC | EAGER, vision=GEMMA3_VISION),
    "qwen3-vl-images": Case(QWEN3_VL, {"speculate": 4}, vision=QWEN3_VL_VISION),
    "qwen3-vl-images-deterministic": Case(QWEN3_VL, DETERMINISTIC | EAGER, vision=QWEN3_VL_VISION),
    "qwen3.5": Case(QWEN3_5, EAGER),
    "qwen3.5-deterministic": Case(QWEN3_5, DETERMINISTIC),
    "qwen3.5-moe": Case(with_layers(shapes.QWEN3_5_35B_A3B, "linear_attention", "full_attention")),
    "granite-mamba": Case(GRANITE),
    "granite-mamba-deterministic": Case(GRANITE, DETERMINISTIC | EAGER),
    "bert": Case(with_layers(BERT_BASE), is_embedding_model=True),
    "qwen3-embedding": Case(QWEN3 | {"max_position_embeddings": 8192}, is_embedding_model=True),
}
