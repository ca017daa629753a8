"""Models from GGUF files, against transformers' logits for the safetensors files from which they were converted."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.gguf_files import SIZES_WITH_WHOLE_BLOCKS, STORABLE_SETTINGS, convert, save_storable_model
from tests.models import cpu, loader_for, logits_of, our_logits, save_adapter, transformers_logits
from tests.servers import at_once
from tests.worker.models.helpers import LLAMA3_ROPE
from tests.worker.test_distributed import ThreadGroup
from tests.worker.workers import start_new_worker
from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.reader import QUANTIZED_TYPES
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.startup.memory import estimate_weight_bytes
from tokenbus_worker.weights.lora import LoraAdapters
from tokenbus_worker.weights.quantization.weight import QuantizedWeight

TOKEN_IDS = list(range(0, 330, 5))


def reference():
    return ReferenceBackend(cpu(), torch.float32)


def assert_matches_transformers(file, folder):
    assert (our_logits(file, reference(), TOKEN_IDS) - transformers_logits(folder, TOKEN_IDS)).abs().max() < 1e-3


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_storable_model(tmp_path_factory.mktemp("llama"), **SIZES_WITH_WHOLE_BLOCKS)


@pytest.fixture(scope="module")
def quantized_file(llama, tmp_path_factory):
    return convert(llama).with_random_blocks(["Q4_K", "Q6_K"]).write(tmp_path_factory.mktemp("file") / "model.gguf")


@pytest.mark.parametrize("family", STORABLE_SETTINGS)
def test_every_family_matches_transformers(tmp_path, family):
    save_storable_model(tmp_path, family)
    assert_matches_transformers(convert(tmp_path).write(tmp_path / "model.gguf"), tmp_path)


def test_a_split_file_in_16_bits_with_fused_tensors_matches_transformers(tmp_path):
    contents = convert(save_storable_model(tmp_path, "mixtral"))
    tensors = contents.tensors
    for layer in ("blk.0", "blk.1"):
        qkv = [tensors.pop(f"{layer}.attn_{part}.weight") for part in "qkv"]
        gate_up = [tensors.pop(f"{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"{layer}.attn_qkv.weight"] = np.concatenate(qkv).astype(np.float16)
        name = f"{layer}.ffn_gate_up_exps.weight"
        tensors[name] = torch.from_numpy(np.concatenate(gate_up, axis=1)).bfloat16().view(torch.uint8).numpy()
        contents.types[name] = "BF16"
    contents.write(tmp_path / "model.gguf", split_max_tensors=7)
    assert_matches_transformers(tmp_path / "model-00002-of-00003.gguf", tmp_path)


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3_ROPE,
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "beta_fast": 16.0},
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 16,
            "attention_factor": 1.25,
            "short_factor": [1.0] * 12,
            "long_factor": [float(number) for number in range(1, 13)],
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_scaled_rope_matches_transformers(tmp_path, rope):
    contents = convert(save_storable_model(tmp_path, rope_parameters={"rope_theta": 1e4, **rope}))
    if rope["rope_type"] == "llama3":
        inv_freq, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(tmp_path))
        contents.tensors["rope_freqs.weight"] = (1e4 ** -torch.arange(0, 1, 1 / 12) / inv_freq).numpy()
    else:
        contents.metadata |= {
            "llama.rope.scaling.type": rope["rope_type"],
            "llama.rope.scaling.factor": rope.get("factor"),
            "llama.rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "llama.rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "llama.rope.scaling.attn_factor": rope.get("attention_factor"),
        }
    if rope["rope_type"] == "longrope":
        for length in ("short", "long"):
            contents.tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
    assert_matches_transformers(contents.write(tmp_path / "model.gguf"), tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_5_text", "qwen3_moe"])
def test_mixed_types_match_their_dequantized_copy_whole_and_sharded(tmp_path, family):
    save_storable_model(tmp_path, family, **SIZES_WITH_WHOLE_BLOCKS)
    contents = convert(tmp_path).with_random_blocks(QUANTIZED_TYPES)
    file = contents.write(tmp_path / "model.gguf")
    expected = our_logits(contents.dequantized().write(tmp_path / "f32.gguf"), reference(), TOKEN_IDS)
    assert (our_logits(file, reference(), TOKEN_IDS) - expected).abs().max() < 1e-3

    shared_tensors = [None, None]
    barrier = threading.Barrier(2)

    def run_rank(rank):
        config, loader = loader_for(file, CpuBackend(cpu(1), has_precise_inputs=True))
        model = config.build(replace(loader, parallel_group=ThreadGroup(rank, shared_tensors, barrier)))
        return logits_of(model, TOKEN_IDS)

    for logits in at_once(run_rank, range(2)):
        token_errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
        assert token_errors.quantile(0.9) < 1e-2  # The fp16 KV cache may change a router's choice for a few tokens.


def test_an_adapter_of_the_original_model_applies(llama, tmp_path):
    tuned = save_adapter(tmp_path / "adapter", llama, target_modules="all-linear")
    file = convert(llama).write(tmp_path / "model.gguf")
    logits = our_logits(file, reference(), TOKEN_IDS, 0, adapters=LoraAdapters({"": tmp_path / "adapter"}))
    assert (logits - tuned(torch.tensor([TOKEN_IDS])).logits[0]).abs().max() < 1e-3


def test_the_memory_estimate_is_near_the_size_of_the_file(quantized_file):
    config, loader = loader_for(quantized_file, CpuBackend(cpu()))
    assert 0.95 < estimate_weight_bytes(config, loader) / quantized_file.stat().st_size < 1


def test_a_file_drafts_for_a_folder(llama, quantized_file):
    assert start_new_worker(llama, speculate=2, draft_model=str(quantized_file)).capacity.max_draft_tokens == 2


def test_a_quantized_file_is_not_quantized_again(quantized_file):
    with pytest.raises(FatalError, match=r"--quantize .* are Q4_K, Q6_K"):
        start_new_worker(quantized_file, quantize="int4")


def test_kernels_that_misread_one_type_are_refused(quantized_file, monkeypatch):
    pack_matrix = CpuBackend.pack_matrix

    def misread(backend, weight, bias):
        if isinstance(weight, QuantizedWeight) and weight.quant_type == "int6":
            weight = replace(weight, qweight=weight.qweight & 47)
        return pack_matrix(backend, weight, bias)

    monkeypatch.setattr(CpuBackend, "pack_matrix", misread)
    with pytest.raises(FatalError, match="misread int6"):
        start_new_worker(quantized_file)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("blk.1.ffn_up.weight", None, r"model\.gguf lacks the tensor for model\.layers\.1\.mlp\.up_proj"),
        ("blk.0.attn_k.weight", (64, 256), r"blk\.0\.attn_k\.weight has the shape \(64, 256\)"),
        ("blk.0.attn_k.scale", (1,), r"it has blk\.0\.attn_k\.scale"),
        ("output_norm.bias", (256,), r"it has output_norm\.bias"),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_refused_by_name(llama, tmp_path, name, shape, message):
    contents = convert(llama)
    contents.tensors.pop(name, None)
    if shape:
        contents.tensors[name] = np.zeros(shape, np.float32)
    with pytest.raises(FatalError, match=message):
        our_logits(contents.write(tmp_path / "model.gguf"), reference(), TOKEN_IDS)
