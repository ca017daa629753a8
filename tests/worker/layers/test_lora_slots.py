"""Slots that are filled, overwritten and refused in place, compared with peft."""

from dataclasses import replace

import pytest
import torch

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
from tokenbus_common.errors import FatalError, NoRoomError
from tokenbus_common.model.adapter_files import AdapterFiles
from tokenbus_common.model.adapter_ranks import RankLimits
from tokenbus_worker.backends.batch import NO_ADAPTER
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.layers.lora_slots import LoraSlots

TOKEN_IDS = list(range(5, 11))
ON_EXPERTS = {"target_parameters": EXPERT_PARAMETERS}


def reference_backend():
    return ReferenceBackend(cpu(), torch.float32)


def triton_backend():
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    return pytest.importorskip("tokenbus_worker.backends.triton").TritonBackend(cpu(), torch.float32)


def build(folder, backend, max_expert_rank=8, max_bytes=1 << 30):
    config, loader = loader_for(folder, backend)
    slots = LoraSlots(2, RankLimits(linear=8, expert=max_expert_rank), backend, loader.checkpoint, max_bytes)
    return config.build(replace(loader, lora_slots=slots)), slots


def fill(slots, slot, folder):
    list(slots.write(slot, slots.read("mine", AdapterFiles.read("mine", folder))))


@pytest.mark.parametrize(
    ("family", "lora_settings", "new_backend"),
    [
        ("mixtral", {}, exact_cpu_backend),
        pytest.param("mixtral", {}, triton_backend, marks=pytest.mark.slow),
        pytest.param("gpt_oss", ON_EXPERTS, reference_backend, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", ON_EXPERTS, exact_cpu_backend, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {}, exact_cpu_backend, marks=pytest.mark.slow),
        pytest.param("olmo", {}, exact_cpu_backend, marks=pytest.mark.slow),  # through the transformers fallback
    ],
)
def test_a_slot_matches_peft_and_keeps_nothing_of_its_last_adapter(tmp_path, family, lora_settings, new_backend):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS.get(family, {}))
    wide = save_adapter(tmp_path / "wide", folder, r=4, target_modules="all-linear", **lora_settings)
    narrow = save_adapter(tmp_path / "narrow", folder, seed=1, r=2, target_modules=["o_proj"])
    wide_logits, narrow_logits = (model(torch.tensor([TOKEN_IDS])).logits[0] for model in (wide, narrow))
    assert (wide_logits - narrow_logits).abs().max() > 0.1

    model, slots = build(folder, new_backend())
    fill(slots, 0, tmp_path / "wide")
    fill(slots, 1, tmp_path / "wide")
    fill(slots, 0, tmp_path / "narrow")
    for slot, expected in {
        0: narrow_logits,
        1: wide_logits,
        NO_ADAPTER: transformers_logits(folder, TOKEN_IDS),
    }.items():
        assert (logits_of(model, TOKEN_IDS, slot) - expected).abs().max() < 3e-2


@pytest.mark.parametrize(
    ("lora_settings", "message"),
    [
        ({"target_modules": ["q_proj"], "r": 9}, "rank 9 in .*q_proj, but --max-lora-rank is 8"),
        ({"target_modules": [], "r": 1, **ON_EXPERTS}, "rank 1 in .*experts.*, but --max-expert-lora-rank is 0"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(tmp_path, lora_settings, message):
    folder = save_tiny_model(tmp_path / "model", "mixtral", **FAMILY_SETTINGS["mixtral"])
    save_adapter(tmp_path / "adapter", folder, **lora_settings)
    _, slots = build(folder, reference_backend(), max_expert_rank=0)
    with pytest.raises(FatalError, match=message):
        fill(slots, 0, tmp_path / "adapter")


def test_slots_that_do_not_fit_in_memory_name_their_flags(tiny_model):
    with pytest.raises(NoRoomError, match="Lower --max-loras"):
        build(tiny_model, reference_backend(), max_bytes=1000)
