"""LoRA adapters, compared with peft."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import (
    FAMILY_SETTINGS,
    cpu,
    exact_cpu_backend,
    loader_for,
    our_logits,
    save_adapter,
    save_tiny_model,
    transformers_logits,
)
from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import NO_ADAPTER
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.lora import LoraAdapters

TOKEN_IDS = list(range(5, 45))
NO_CHECKPOINT = RandomCheckpoint(torch.float32, torch.device("cpu"))


def build_with_adapter(model_folder, adapter_folder):
    adapters = LoraAdapters({"mine": adapter_folder})
    config, loader = loader_for(model_folder, ReferenceBackend(cpu(), torch.float32), adapters=adapters)
    config.build(loader)
    adapters.check_all_used(loader.checkpoint)


@pytest.mark.parametrize(
    ("family", "lora_settings"),
    [
        ("llama", {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"1.mlp.up_proj": 3}, "use_rslora": True}),
        ("phi3", {"target_modules": "all-linear", "alpha_pattern": {"o_proj": 1}}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
    ],
)
def test_logits_match_peft(tmp_path, family, lora_settings):
    model_folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    adapter_folders = {}
    expected_logits = {NO_ADAPTER: transformers_logits(model_folder, TOKEN_IDS)}
    for adapter_index, lora_rank in enumerate([2, 9]):
        name = f"rank-{lora_rank}"
        adapter_folders[name] = tmp_path / name
        peft_model = save_adapter(tmp_path / name, model_folder, r=lora_rank, lora_alpha=2, **lora_settings)
        expected_logits[adapter_index] = peft_model(torch.tensor([TOKEN_IDS])).logits[0]
    # The two adapters differ by far more than the tolerance, so applying the wrong one cannot pass.
    assert (expected_logits[0] - expected_logits[1]).abs().max() > 0.3

    adapters = LoraAdapters(adapter_folders)
    for adapter_index, expected in expected_logits.items():
        actual = our_logits(model_folder, exact_cpu_backend(), TOKEN_IDS, adapter_index, adapters=adapters)
        assert (actual - expected).abs().max() < 3e-2
    adapters.check_all_used(NO_CHECKPOINT)


@pytest.mark.parametrize(
    ("lora_settings", "model_settings", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {"seed": 1}, "has lm_head.weight, which cannot be applied"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding_A"),
        ({}, {"hidden_size": 48}, "is for another model"),
    ],
)
def test_an_unsupported_adapter_is_refused_with_the_cause(tiny_model, tmp_path, lora_settings, model_settings, message):
    base_model = save_tiny_model(tmp_path / "model", **model_settings)
    save_adapter(tmp_path / "adapter", base_model, **lora_settings)
    with pytest.raises(FatalError, match=message):
        build_with_adapter(tiny_model, tmp_path / "adapter")


@pytest.mark.parametrize(("is_tied", "trained_as"), [(False, torch.float32), (True, torch.bfloat16)])
def test_copies_of_the_embeddings_pass_only_while_they_are_unchanged(tmp_path, is_tied, trained_as):
    model_folder = save_tiny_model(tmp_path / "model", dtype=torch.float32, tie_word_embeddings=is_tied)
    adapter_folder = tmp_path / "adapter"
    peft_model = save_adapter(adapter_folder, model_folder, target_modules=["q_proj"])
    peft_model.to(trained_as).float().save_pretrained(adapter_folder, save_embedding_layers=True)
    build_with_adapter(model_folder, adapter_folder)

    weights_file = adapter_folder / "adapter_model.safetensors"
    saved = {key: tensor.clone() for key, tensor in load_file(weights_file).items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        trained = saved[f"base_model.model.{name}"].clone()
        trained[-1, -1] += 1e-4
        save_file(saved | {f"base_model.model.{name}": trained}, weights_file)
        with pytest.raises(FatalError, match=r"(embed_tokens|lm_head)\.weight, which cannot be applied"):
            build_with_adapter(model_folder, adapter_folder)


def test_lora_weights_for_a_vision_tower_are_ignored(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}', encoding="utf-8-sig")
    towers = ["vision_tower.vision_model", "model.vision_tower", "model.visual"]
    tensors = {f"base_model.model.{tower}.q_proj.lora_A.weight": torch.ones(2, 4) for tower in towers}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    LoraAdapters({"mine": tmp_path}).check_all_used(NO_CHECKPOINT)


def test_an_alpha_pattern_that_is_no_regular_expression_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "alpha_pattern": {"(": 2}}')
    save_file({}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(FatalError, match=r"alpha_pattern.*no regular expression"):
        LoraAdapters({"mine": tmp_path})
