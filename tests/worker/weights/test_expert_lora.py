"""LoRA adapters on experts and routers, compared with peft."""

import pytest
import torch
from safetensors.torch import save_file

from tests.models import (
    EXPERT_PARAMETERS,
    FAMILY_SETTINGS,
    cpu,
    exact_cpu_backend,
    loader_for,
    logits_of,
    save_adapter,
    save_tiny_model,
    transformers_logits,
)
from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import NO_ADAPTER
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.weights.lora import LoraAdapters

TOKEN_IDS = list(range(5, 25))


def build(model_folder, backend, *adapter_folders):
    adapters = LoraAdapters({folder.name: folder for folder in adapter_folders})
    config, loader = loader_for(model_folder, backend, adapters=adapters)
    model = config.build(loader)
    adapters.check_all_used(loader.checkpoint)
    return model


@pytest.mark.parametrize(
    ("family", "lora_settings"),
    [
        (
            "gpt_oss",
            {"target_parameters": [*EXPERT_PARAMETERS, "router.weight"], "alpha_pattern": {"router.weight": 3}},
        ),
        ("granitemoe", {"target_parameters": ["experts.gate_up_proj", "router.weight"], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"], "alpha_pattern": {"1.mlp.experts.down_proj": 20}}),
        ("mixtral", {"target_modules": "all-linear"}),  # which peft extends to the experts and the router
        ("gemma4_text", {"target_modules": "all-linear", "target_parameters": EXPERT_PARAMETERS}),
    ],
)
def test_logits_match_peft(tmp_path, family, lora_settings):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    expected = {NO_ADAPTER: transformers_logits(folder, TOKEN_IDS)}
    for index, lora_rank in enumerate([2, 5]):
        tuned = save_adapter(tmp_path / str(index), folder, r=lora_rank, **{"target_modules": []} | lora_settings)
        expected[index] = tuned(torch.tensor([TOKEN_IDS])).logits[0]
    assert (expected[0] - expected[1]).abs().max() > 0.1

    reference_model = build(folder, ReferenceBackend(cpu(), torch.float32), tmp_path / "0", tmp_path / "1")
    cpu_model = build(folder, exact_cpu_backend(), tmp_path / "0", tmp_path / "1")
    for index, logits in expected.items():
        assert (logits_of(reference_model, TOKEN_IDS, index) - logits).abs().max() < 1e-3
        # The CPU backend's fp16 KV cache may change a router's choice for a few tokens.
        assert (logits_of(cpu_model, TOKEN_IDS, index) - logits).abs().amax(1).quantile(0.9) < 3e-2


def test_an_adapter_with_tensors_for_every_expert_matches_peft(tmp_path):
    """The layout from transformers 4, whose experts were modules."""
    folder = save_tiny_model(tmp_path / "model", "mixtral", **FAMILY_SETTINGS["mixtral"])
    tuned = save_adapter(tmp_path / "adapter", folder, target_modules=[], target_parameters=EXPERT_PARAMETERS)
    tensors = {}
    for layer_idx, layer in enumerate(tuned.base_model.model.model.layers):
        gate_up_b, gate_up_a, _ = layer.mlp.experts.base_layer.get_delta_factors("default")
        down_b, down_a, _ = layer.mlp.experts.get_delta_factors("default")
        gate_b, up_b = gate_up_b.chunk(2, dim=1)
        for name, lora_a, lora_b in [("w1", gate_up_a, gate_b), ("w3", gate_up_a, up_b), ("w2", down_a, down_b)]:
            for expert_id in range(len(lora_a)):
                key = f"base_model.model.model.layers.{layer_idx}.block_sparse_moe.experts.{expert_id}.{name}"
                tensors[f"{key}.lora_A.weight"] = lora_a[expert_id].clone()
                tensors[f"{key}.lora_B.weight"] = lora_b[expert_id].contiguous()
    save_file(tensors, tmp_path / "adapter" / "adapter_model.safetensors")

    model = build(folder, ReferenceBackend(cpu(), torch.float32), tmp_path / "adapter")
    assert (logits_of(model, TOKEN_IDS, 0) - tuned(torch.tensor([TOKEN_IDS])).logits[0]).abs().max() < 1e-3


def test_an_adapter_for_experts_of_another_size_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "mixtral", num_local_experts=4)
    other = save_tiny_model(tmp_path / "other", "mixtral", num_local_experts=4, intermediate_size=60)
    save_adapter(tmp_path / "adapter", other, target_modules=[], target_parameters=EXPERT_PARAMETERS)
    with pytest.raises(FatalError, match=r"experts\.base_layer\.lora_A\.weight, which cannot be applied"):
        build(folder, ReferenceBackend(cpu(), torch.float32), tmp_path / "adapter")
