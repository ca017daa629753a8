"""A model that is served on the triton backend, against `reference`."""

import pytest
import torch

from tests.models import FAMILY_SETTINGS, TINY, cpu, our_logits, save_tiny_model
from tests.servers import at_once
from tokenbus_common.settings import RankSettings, WorkerSettings
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.devices import open_device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models import FAMILIES
from tokenbus_worker.startup import selfcheck
from tokenbus_worker.weights.checkpoint import RandomCheckpoint

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
GPU = torch.cuda.is_available()
ON_A_GPU = pytest.mark.skipif(not GPU, reason="needs a GPU")
JOBS = [(5, 90), (16, 40), (33, 64), (200, 7), (700, 33)] * 3 if GPU else [(3, 6), (15, 4), (40, 3)]


@pytest.mark.parametrize(
    ("dtype", "graphs", "slack"),
    [
        ("float32", "4,16", 0.01),  # most batches are padded
        pytest.param("float32", "0", 0.01, marks=ON_A_GPU),
        pytest.param("bfloat16", "1,2,4,8,16", 0.3, marks=ON_A_GPU),
    ],
)
def test_served_tokens_are_those_of_the_reference_backend(processes, tmp_path, dtype, graphs, slack):
    folder = save_tiny_model(tmp_path / "model", "qwen3")
    flags = f"--backend triton --dtype {dtype} --cuda-graphs {graphs} --kv-cache-tokens 2048 --max-batch-tokens 256"
    server = processes.gateway("serve", folder, *flags.split()).ready()
    prompts = [(torch.randint(300, (length,)).tolist(), count) for length, count in JOBS]
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "repetition_penalty": 1.3}
    replies = at_once(lambda job: server.choice(job[0], max_tokens=job[1], **fields)["token_ids"], prompts)
    for (prompt, count), reply in zip(prompts, replies, strict=True):
        assert len(reply) == count
        every = our_logits(folder, ReferenceBackend(cpu(), torch.float32), prompt + reply)
        for index, token in enumerate(reply):
            logits, seen = every[len(prompt) + index - 1], prompt + reply[:index]
            logits[seen] = torch.minimum(logits[seen] / 1.3, logits[seen] * 1.3)
            assert logits.max() - logits[token] < slack


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"quantize": "int8"}),
        ("gemma3_text", {"kv_type": "fp8"}),
        ("lfm2", {"kv_type": "int8"}),
        ("mixtral", {"quantize": "int4"}),
        ("qwen3_5_text", {}),
    ],
)
def test_other_layers_agree_with_the_reference_backend(family, options, monkeypatch):
    from tokenbus_worker.backends.triton import TritonBackend

    device, dtype = (open_device(WorkerSettings(device="cuda:0")), torch.bfloat16) if GPU else (cpu(), torch.float16)
    if not GPU:
        monkeypatch.setattr(selfcheck, "LENGTHS", [2, 3, 2])  # the interpreter is slow
    config = FAMILIES[family].model_validate({**TINY, **FAMILY_SETTINGS[family]})
    ranks, checkpoint = ParallelGroup(RankSettings(), "gloo"), RandomCheckpoint(dtype, device.place)
    loader = WeightLoader(checkpoint, TritonBackend(device, dtype), ranks, device, 128, **options)
    assert 0 < selfcheck.check_kernels(config, loader) < 0.05


@ON_A_GPU
def test_more_workers_than_gpus_are_refused(processes, tiny_model):
    assert "more worker processes than GPUs" in processes.failure(
        "serve", tiny_model, "--workers", torch.cuda.device_count() + 1
    )


@ON_A_GPU
def test_a_model_that_does_not_fit_is_refused_with_the_figures(processes, tiny_model):
    message = processes.failure("serve", tiny_model, "--cuda-memory-fraction", 0.001)
    assert "does not fit" in message
    assert "GiB" in message
