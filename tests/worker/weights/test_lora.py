import pytest
import torch
from safetensors.torch import save_file

from tests.models import (
    FAMILY_SETTINGS,
    cpu,
    loader_for,
    our_logits,
    save_adapter,
    save_tiny_model,
    transformers_logits,
)
from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.weights.lora import LoraAdapters

TOKENS = list(range(5, 45))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"1.mlp.up_proj": 3}, "use_rslora": True}),
        ("phi3", {"target_modules": "all-linear", "alpha_pattern": {"o_proj": 1}}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
    ],
)
def test_logits_are_those_of_peft(tmp_path, family, settings):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    tuned = [
        save_adapter(tmp_path / str(rank), folder, r=rank, lora_alpha=2, **settings)(torch.tensor([TOKENS])).logits[0]
        for rank in (2, 9)
    ]
    adapters = LoraAdapters({name: tmp_path / name for name in "29"})
    for index, expected in enumerate([transformers_logits(folder, TOKENS), *tuned], -1):
        got = our_logits(folder, CpuBackend(cpu()), TOKENS, index, adapters=adapters)
        assert (got - expected).abs().max() < 3e-2
    assert (tuned[0] - tuned[1]).abs().max() > 0.3
    adapters.check_all_used()


@pytest.mark.parametrize(
    ("settings", "sizes", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "has lm_head.weight, which cannot be applied"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding_A"),
        ({}, {"hidden_size": 48}, "is for another model"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tiny_model, tmp_path, settings, sizes, cause):
    def load():
        adapters = LoraAdapters({"mine": tmp_path / "adapter"})
        family, loader = loader_for(tiny_model, ReferenceBackend(cpu(), torch.float32), adapters=adapters)
        family.build(loader)
        adapters.check_all_used()

    save_adapter(tmp_path / "adapter", save_tiny_model(tmp_path / "model", **sizes), **settings)
    with pytest.raises(FatalError, match=cause):
        load()


def test_factors_for_a_vision_tower_are_ignored(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    towers = "vision_tower.vision_model", "model.vision_tower", "model.visual"
    factors = {f"base_model.model.{tower}.q_proj.lora_A.weight": torch.ones(2, 4) for tower in towers}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    LoraAdapters({"mine": tmp_path}).check_all_used()
