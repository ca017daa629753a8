"""Decoders that run through transformers' modelling code, against that code by itself."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from structlog.testing import capture_logs

from tests.models import cpu, loader_for, our_logits, save_tiny_model, transformers_logits
from tests.published import CONFIGS, publish
from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.models import FAMILIES, read_model_config
from tokenbus_worker.startup.selfcheck import check_kernels
from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.lora import LoraAdapters

TOKENS = list(range(5, 285, 7))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 24, "qk_nope_head_dim": 8, "v_head_dim": 12}
OWN_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class OwnConfig(Olmo2Config):
    model_type = "own"

class Own(Olmo2ForCausalLM):
    config_class = OwnConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 2 * output.logits
        return output
"""


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(cpu(1))


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("olmo"), "olmo2")


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def edited(folder, copy, **changes):
    config = shutil.copytree(folder, copy) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return copy


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmo2", {}),
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.3, "tie_word_embeddings": True}),
        ("phi", {}),  # a head with a bias
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 48}),  # learned positions, and a body within a body
        ("phimoe", {**EXPERTS, "sliding_window": 9}),  # renamed experts, and a window in the mask alone
        ("granitemoe", EXPERTS),  # experts stored as one tensor
        ("deepseek_v3", {**LATENT, "num_key_value_heads": 6}),  # keys wider than values
    ],
)
def test_logits_are_those_of_transformers(tmp_path, backend, family, settings):
    save_tiny_model(tmp_path, family, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", attn_implementation="eager")
    expected = model.requires_grad_(False)(torch.tensor([TOKENS])).logits[0]
    assert error(our_logits(tmp_path, backend, TOKENS), expected) < 3e-3


@pytest.mark.parametrize("kind", ["dynamic", "yarn", "llama3"])
def test_rope_flags_apply_at_the_longest_length(olmo, tmp_path, backend, kind):
    flags = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 16}
    rope = {**flags, "rope_theta": 10000.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    plain = edited(olmo, tmp_path / "plain", max_position_embeddings=16)
    expected = transformers_logits(edited(plain, tmp_path / "stretched", rope_parameters=rope), TOKENS)
    assert error(our_logits(plain, backend, TOKENS, rope_flags=flags), expected) < 3e-3


def test_a_row_has_the_same_bits_in_any_batch(olmo, backend):
    family, loader = loader_for(olmo, backend, 16)
    model = family.build(loader)
    model.allocate(3, 1)
    memory = torch.tensor([[*TOKENS[slot:][:16], slot] for slot in range(3)], dtype=torch.int32)

    def step(*sequences):
        columns = np.array([[*each, -1, 0] for each in sequences]).T
        batch = Batch.from_packed(
            torch.from_numpy(pack_batch(*columns)), int(columns[2].sum()), len(sequences), *memory.split(16, 1)
        )
        return model.logits(model(batch))

    alone = torch.cat([step((1, position, 1)) for position in range(7)])
    assert torch.equal(step((0, 0, 5), (1, 0, 7), (2, 0, 3))[5:12], alone)


def test_an_adapter_applies_to_the_rows_that_choose_it(olmo, tmp_path, backend):
    layer, down, up = "model.layers.1.mlp.up_proj", torch.randn(4, 72) / 4, torch.randn(100, 4) / 4
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 4}')
    model = transformers.AutoModelForCausalLM.from_pretrained(olmo, dtype="float32").requires_grad_(False)
    for adapter in (-1, 0):
        got = our_logits(olmo, backend, TOKENS, adapter, adapters=LoraAdapters({"one": tmp_path}))
        assert error(got, model(torch.tensor([TOKENS])).logits[0]) < 3e-3
        model.get_submodule(layer).weight += up @ down


def test_quantization_reaches_the_linear_layers(olmo, backend):
    assert 3e-3 < error(our_logits(olmo, backend, TOKENS, quantize="int8"), transformers_logits(olmo, TOKENS)) < 0.1


def test_random_weights_and_the_check_of_the_kernels(olmo, backend):
    family, loader = loader_for(olmo, backend)
    assert family.num_weights() == pytest.approx(loader.checkpoint.num_weights(), rel=0.02)
    check_kernels(family, loader)
    family.build(replace(loader, checkpoint=RandomCheckpoint(torch.bfloat16, torch.device("cpu"))))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "t5"}, "an encoder and a decoder"),
        ({"model_type": "vit"}, "no causal language model"),
        ({"model_type": "unheard_of"}, "knows it"),
        ({"model_type": "bloom"}, "ALiBi.*attention interface"),
        ({"model_type": "mamba"}, "recurrent or convolutional state"),
        ({"model_type": "gpt_oss", **EXPERTS}, "attention sinks"),
        ({"model_type": "llama4_text"}, "chunked attention"),
        ({"is_causal": False}, "not causal"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(olmo, tmp_path, backend, changes, cause):
    with pytest.raises(FatalError, match=f"model_type {changes.get('model_type', 'olmo2')} .*({cause})"):
        build(edited(olmo, tmp_path / "model", **changes), backend, "model_type" in changes)


def build(folder, backend, random):
    family, loader = loader_for(folder, backend)
    checkpoint = RandomCheckpoint(torch.bfloat16, torch.device("cpu")) if random else loader.checkpoint
    family.build(replace(loader, checkpoint=checkpoint))


def test_tensor_parallelism_is_refused(olmo, backend):
    family, loader = loader_for(olmo, backend)
    with pytest.raises(FatalError, match="--tensor-parallel"):
        family.build(replace(loader, ranks=SimpleNamespace(size=2)))


def test_code_that_mixes_rows_outside_attention_fails_the_probe(olmo, backend, monkeypatch):
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    monkeypatch.setattr(mlp, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(FatalError, match="its logits differ"):
        our_logits(olmo, backend, TOKENS)


def test_a_repository_s_code_runs_only_when_trusted(olmo, tmp_path, backend, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    named = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    known, own = (edited(olmo, tmp_path / kind, model_type=kind, auto_map=named) for kind in ("olmo2", "own"))
    (known / "own.py").write_text("raise SystemExit")
    (own / "own.py").write_text(OWN_CODE)
    family, loader = loader_for(known, backend)
    plain = family.build(loader)
    with pytest.raises(FatalError, match="--trust-remote-code"):
        read_model_config(ModelFiles(str(own), None))
    trusted = read_model_config(ModelFiles(str(own), None), None, trust_remote_code=True).build(loader)
    hidden = torch.randn(3, 72)
    assert torch.equal(trusted.logits(hidden), 2 * plain.logits(hidden))


def test_a_family_of_our_own_goes_before_the_repository_s_code(olmo, tmp_path):
    folder = edited(olmo, tmp_path / "phi", model_type="phi3", auto_map={"AutoModelForCausalLM": "own.Own"})
    with capture_logs() as lines:
        assert type(read_model_config(ModelFiles(str(folder), None), None, trust_remote_code=True)) is FAMILIES["phi3"]
    assert lines[0]["model_type"] == "phi3"


def test_a_published_quantization_gives_the_logits_of_its_plain_twin(olmo, tmp_path, backend):
    publish(olmo, tmp_path / "coded", tmp_path / "twin", CONFIGS["gptq-act-order"])
    assert error(our_logits(tmp_path / "coded", backend, TOKENS), transformers_logits(tmp_path / "twin", TOKENS)) < 5e-3
