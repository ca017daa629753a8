"""A worker refuses to serve on kernels that disagree with `reference`."""

import pytest
import torch

from tests.models import cpu
from tests.published import CONFIGS, publish
from tests.worker.workers import start_new_worker
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import RankSettings
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models import FAMILIES
from tokenbus_worker.startup.selfcheck import TOLERANCE, check_kernels
from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.quantization.weight import QuantizedWeight


def no_activation(backend, x, *_, **__):
    return x


def always_greedy(backend, logits, _params):
    return logits.argmax(1).int()


@pytest.mark.parametrize(("method", "faulty_kernel"), [("activate", no_activation), ("sample", always_greedy)])
def test_wrong_kernels_are_refused(tiny_model, monkeypatch, method, faulty_kernel):
    monkeypatch.setattr(CpuBackend, method, faulty_kernel)
    with pytest.raises(FatalError, match="--disable-custom-kernels"):
        start_new_worker(tiny_model)


def test_wrong_fp8_products_are_refused(tiny_model, tmp_path, monkeypatch):
    pack_matrix = CpuBackend.pack_matrix

    def flip_quantized_weights(backend, weight, bias):
        if isinstance(weight, QuantizedWeight):
            weight = weight.dequantize().flip(0)
        return pack_matrix(backend, weight, bias)

    publish(tiny_model, tmp_path / "fp8", tmp_path / "dequantized", CONFIGS["fp8"])
    start_new_worker(tmp_path / "fp8")
    monkeypatch.setattr(CpuBackend, "pack_matrix", flip_quantized_weights)
    with pytest.raises(FatalError, match="--disable-custom-kernels"):
        start_new_worker(tmp_path / "fp8")


def test_wrong_12_bit_products_are_refused(tiny_model, monkeypatch):
    pack_matrix = CpuBackend.pack_matrix

    def flip_16_bit_weights(backend, weight, bias):
        return pack_matrix(backend, weight.flip(0) if weight.dtype.itemsize == 2 else weight, bias)

    monkeypatch.setattr(CpuBackend, "pack_matrix", flip_16_bit_weights)
    with pytest.raises(FatalError, match=r"misread torch\.bfloat16 weights"):
        start_new_worker(tiny_model)


@pytest.mark.parametrize("family", FAMILIES)
def test_right_kernels_pass_with_every_family_s_default_heads(family):
    sizes = {"vocab_size": 9, "hidden_size": 2048, "intermediate_size": 9, "max_position_embeddings": 128}
    config = FAMILIES[family].model_validate({**sizes, "num_hidden_layers": 6, "num_attention_heads": 32})
    checkpoint = RandomCheckpoint(torch.bfloat16, torch.device("cpu"))
    loader = WeightLoader(checkpoint, CpuBackend(cpu()), ParallelGroup(RankSettings(), "gloo"), cpu(), max_seq_len=128)
    assert check_kernels(config, loader) < TOLERANCE[torch.float32] / 2
