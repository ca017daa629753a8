"""Small random models, made by transformers, and tokenbus's own logits for them."""

import numpy as np
import torch
import transformers

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import STAND_IN_TEMPLATE, read_tokenizer
from tokenbus_common.settings import RankSettings, WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models import read_model_config
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint

TINY = {
    "vocab_size": 333,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "eos_token_id": 332,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
FAMILY_SETTINGS = {  # each turns on what is particular to it
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 20,
        "query_pre_attn_scalar": 30,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 32},
    "llama": {},
    "mistral": {"sliding_window": 37},
    "mixtral": {"num_local_experts": 4, "sliding_window": 270},
    "phi3": {"pad_token_id": 0, "partial_rotary_factor": 0.75},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"num_key_value_heads": 1, "attention_bias": True},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    },
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
}


def save_tiny_model(folder, family="llama", dtype=torch.bfloat16, shard_size="1GB", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**TINY, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # ones and zeros would hide a norm or a bias that is left out
            parameter += torch.randn_like(parameter) / 4
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    stand_in = read_tokenizer(ModelFiles(str(folder), None))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=stand_in, chat_template=STAND_IN_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(folder, model_folder, seed=0, **settings):
    """Returns the adapted model."""
    import peft  # the GPU's checks run without it

    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval().requires_grad_(False)


def cpu(threads=2):
    return CpuDevice(WorkerSettings(threads=threads), None)


def loader_for(folder, backend, positions=1024, rope_flags=None, **options):
    files = ModelFiles(str(folder), None)
    family = read_model_config(files, rope_flags)
    checkpoint = SafetensorsCheckpoint(files.weight_files(), None, family.quantization_config)
    return family, WeightLoader(checkpoint, backend, ParallelGroup(RankSettings(), "gloo"), cpu(), positions, **options)


def our_logits(folder, backend, tokens, adapter=-1, **options):
    family, loader = loader_for(folder, backend, len(tokens), **options)
    return logits_of(family.build(loader), tokens, adapter)


def logits_of(model, tokens, adapter=-1):
    """For every position, on the CPU. The second half of the tokens comes in a step of its own."""
    blocks, half = -(-len(tokens) // 16), len(tokens) // 2
    memory, parts = torch.tensor([tokens + list(range(blocks))], dtype=torch.int32), []
    model.allocate(blocks, 1)
    for computed, count in ((0, half), (half, len(tokens) - half)):
        packed = torch.from_numpy(pack_batch(*np.array([[0], [computed], [count], [adapter], [0]])))
        batch = Batch.from_packed(packed, count, 1, memory[:, : len(tokens)], memory[:, len(tokens) :])
        parts.append(model.logits(model(batch)))
    return torch.cat(parts)


def transformers_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]
