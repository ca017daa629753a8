"""Tiny random models that transformers saves, and the logits that tokenbus and transformers compute for them."""

import copy
import math

import numpy as np
import torch
import transformers

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.gguf.files import GgufFiles
from tokenbus_common.model.opening import open_model_files
from tokenbus_common.model.vocabulary import STAND_IN_TEMPLATE, read_tokenizer
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_common.settings import RankSettings, WorkerSettings
from tokenbus_worker.backends.batch import NO_ADAPTER, Batch, pack_batch
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.interface import CacheSizes
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models import read_model_config
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint
from tokenbus_worker.weights.gguf.checkpoint import GgufCheckpoint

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
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
GROUPED_MOE = {
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
SHORT_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 64}
EXPERT_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]  # for peft's `target_parameters`
# The settings, on top of TINY, that turn on the features particular to a family.
FAMILY_SETTINGS = {
    "deepseek_v3": {
        **GROUPED_MOE,
        "num_key_value_heads": 6,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 20,
        "v_head_dim": 12,
        "kv_lora_rank": 36,
        "q_lora_rank": 28,
        "attention_bias": True,
        "rope_parameters": {**SHORT_YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 20,
        "query_pre_attn_scalar": 30,
        "final_logit_softcapping": 3.0,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
        "global_head_dim": 40,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 333,
        "hidden_size_per_layer_input": 10,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
        "final_logit_softcapping": 3.0,
    },
    "glm4_moe": {**GROUPED_MOE, "use_qk_norm": True, "attention_bias": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20, "rope_parameters": SHORT_YARN},
    "granite": GRANITE,
    "granitemoe": {**GRANITE, "num_local_experts": 4},
    "granitemoehybrid": {
        **GRANITE,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 9,
        "mamba_d_state": 10,
        "mamba_proj_bias": True,
        "num_local_experts": 4,
        "shared_intermediate_size": 50,
    },
    "granitemoeshared": {**GRANITE, "num_local_experts": 4, "shared_intermediate_size": 50},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 32},
    "llama": {},
    "ministral3": {"rope_parameters": {**SHORT_YARN, "llama_4_scaling_beta": 0.3}},
    "mistral": {"sliding_window": 37},
    "mixtral": {"num_local_experts": 4, "sliding_window": 270},
    "phi3": {"pad_token_id": 0, "partial_rotary_factor": 0.75},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"num_key_value_heads": 1, "attention_bias": True},
    "qwen3_5_moe_text": {
        **DELTA_NET,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 50,
    },
    "qwen3_5_text": DELTA_NET,
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20, "pad_token_id": 0},
}


def save_tiny_model(folder, family="llama", dtype=torch.bfloat16, shard_size="1GB", seed=0, **settings):
    """Save a random model of the model type `family`, with a tokenizer. Returns `folder`."""
    torch.manual_seed(seed)
    hf_config = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY | settings))
    model = transformers.AutoModelForCausalLM.from_config(hf_config).requires_grad_(False)
    for parameter in model.state_dict().values():
        if parameter.dim() == 1:  # The initial ones and zeros would hide a norm or a bias that is never applied.
            parameter += torch.randn_like(parameter) / 4
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)

    stand_in = read_tokenizer(ModelFiles(str(folder), None))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=stand_in, chat_template=STAND_IN_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(folder, model_folder, seed=0, **settings):
    """Save a random LoRA adapter for a saved model. Returns peft's model with the adapter applied."""
    import peft  # This import is late because the GPU checks run without peft.

    torch.manual_seed(seed)
    base_model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    model = peft.get_peft_model(base_model, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval().requires_grad_(False)


def cpu(threads=2):
    return CpuDevice(WorkerSettings(threads=threads), None)


def exact_cpu_backend(threads=2):
    """As with --dtype float32. Tiny random models amplify rounding, which would hide a small fault in a layer."""
    return CpuBackend(cpu(threads), has_precise_inputs=True)


def loader_for(folder, backend, max_seq_len=1024, rope_overrides=None, device=None, **loader_options):
    """Returns a saved model's `ModelConfig`, and a `WeightLoader` for a single rank."""
    is_exact = isinstance(backend, CpuBackend) and not backend.rounds_products
    dtype = torch.float32 if is_exact else None
    files = open_model_files(str(folder), None)
    config = read_model_config(files, rope_overrides)
    if isinstance(files, GgufFiles):
        checkpoint = GgufCheckpoint(files, dtype)
    else:
        checkpoint = SafetensorsCheckpoint(files.weight_files(), dtype, config.quantization_config)
    parallel_group = ParallelGroup(RankSettings(), "gloo")
    return config, WeightLoader(checkpoint, backend, parallel_group, device or cpu(), max_seq_len, **loader_options)


def make_batch(slot_table, max_seq_len, *, slots, num_computed, num_scheduled, adapter_index=NO_ADAPTER):
    """A batch on the CPU. A row of `slot_table` is `max_seq_len` token ids, followed by the slot's block table."""
    num_seqs = len(slots)
    adapter_indices = np.full(num_seqs, adapter_index)
    state_slots = np.full(num_seqs, 0)
    packed = pack_batch(np.array(slots), np.array(num_computed), np.array(num_scheduled), adapter_indices, state_slots)
    token_ids = slot_table[:, :max_seq_len]
    block_tables = slot_table[:, max_seq_len:]
    return Batch.from_packed(torch.from_numpy(packed), sum(num_scheduled), num_seqs, token_ids, block_tables)


def our_logits(folder, backend, token_ids, adapter_index=NO_ADAPTER, **loader_options):
    """tokenbus's logits for every position, from a saved model."""
    config, loader = loader_for(folder, backend, len(token_ids), **loader_options)
    return logits_of(config.build(loader), token_ids, adapter_index)


def logits_of(model, token_ids, adapter_index=NO_ADAPTER):
    """A built model's logits for every position. The prefill has two chunks, so the second reads the caches."""
    seq_len = len(token_ids)
    num_blocks = math.ceil(seq_len / BLOCK_SIZE)
    model.allocate(CacheSizes(num_blocks, num_blocks, num_state_slots=1))
    block_table = list(range(num_blocks))
    slot_table = torch.tensor([token_ids + block_table], dtype=torch.int32)
    logits = []
    for chunk in (range(seq_len // 2), range(seq_len // 2, seq_len)):
        batch = make_batch(
            slot_table,
            seq_len,
            slots=[0],
            num_computed=[chunk.start],
            num_scheduled=[len(chunk)],
            adapter_index=adapter_index,
        )
        logits.append(model.logits(model(batch)))
    return torch.cat(logits)


def transformers_logits(folder, token_ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0]
