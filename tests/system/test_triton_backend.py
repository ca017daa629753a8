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
pytestmark = [pytest.mark.gpu, pytest.mark.slow]
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# (prompt length, output length) of every request. Triton's interpreter has time for short ones only.
REQUEST_LENS = [(5, 90), (16, 40), (33, 64), (200, 7), (700, 33)] * 3 if HAS_GPU else [(3, 6), (15, 4), (40, 3)]
REPETITION_PENALTY = 1.3


def assert_greedy_under_reference(folder, prompt, output, tolerance):
    """Every output token has the highest logit under `reference`, or is within the tolerance of it."""
    all_logits = our_logits(folder, ReferenceBackend(cpu(), torch.float32), prompt + output)
    for index, token_id in enumerate(output):
        logits = all_logits[len(prompt) + index - 1]
        seen = prompt + output[:index]
        logits[seen] = torch.minimum(logits[seen] / REPETITION_PENALTY, logits[seen] * REPETITION_PENALTY)
        assert logits.max() - logits[token_id] < tolerance


@pytest.mark.parametrize(
    ("dtype", "graph_sizes", "tolerance"),
    [
        ("float32", "4,16", 0.01),  # most batches are padded
        pytest.param("float32", "0", 0.01, marks=needs_gpu),
        pytest.param("bfloat16", "1,2,4,8,16", 0.3, marks=needs_gpu),
    ],
)
def test_served_tokens_are_those_of_the_reference_backend(processes, tmp_path, dtype, graph_sizes, tolerance):
    folder = save_tiny_model(tmp_path / "model", "qwen3")
    flags = f"--backend triton --dtype {dtype} --cuda-graphs {graph_sizes} --kv-cache-tokens 2048"
    server = processes.gateway("serve", folder, *flags.split(), "--max-batch-tokens", 256).ready()

    def generate(request_lens):
        prompt_len, output_len = request_lens
        prompt = torch.randint(300, (prompt_len,)).tolist()
        choice = server.choice(
            prompt,
            max_tokens=output_len,
            temperature=0,
            ignore_eos=True,
            return_token_ids=True,
            repetition_penalty=REPETITION_PENALTY,
        )
        assert len(choice["token_ids"]) == output_len
        return prompt, choice["token_ids"]

    for prompt, output in at_once(generate, REQUEST_LENS):
        assert_greedy_under_reference(folder, prompt, output, tolerance)


@pytest.mark.parametrize(
    ("model_type", "loader_options"),
    [
        ("gpt2", {"quantize": "int8"}),
        ("gemma3_text", {"kv_cache_dtype": "fp8"}),
        ("lfm2", {"kv_cache_dtype": "int8"}),
        ("mixtral", {"quantize": "int4"}),
        ("qwen3_5_moe_text", {}),
        ("deepseek_v3", {}),
        ("gemma4_text", {}),
        ("gpt_oss", {}),
        ("granitemoehybrid", {}),
        ("ministral3", {}),
    ],
)
def test_other_layers_agree_with_the_reference_backend(model_type, loader_options, monkeypatch):
    from tokenbus_worker.backends.triton import TritonBackend

    if HAS_GPU:
        device = open_device(WorkerSettings(device="cuda:0"))
        dtype = torch.bfloat16
    else:
        device = cpu()
        dtype = torch.float16
        monkeypatch.setattr(selfcheck, "PROMPT_LENS", [2, 3, 2])  # the interpreter is slow
    config = FAMILIES[model_type].model_validate({**TINY, **FAMILY_SETTINGS[model_type]})
    loader = WeightLoader(
        checkpoint=RandomCheckpoint(dtype, device.place),
        backend=TritonBackend(device, dtype),
        parallel_group=ParallelGroup(RankSettings(), "gloo"),
        device=device,
        max_seq_len=128,
        **loader_options,
    )
    assert 0 < selfcheck.check_kernels(config, loader) < 0.05


@needs_gpu
def test_more_workers_than_gpus_are_refused(processes, tiny_model):
    message = processes.failure("serve", tiny_model, "--workers", torch.cuda.device_count() + 1)
    assert "more worker processes than GPUs" in message


@needs_gpu
def test_a_model_that_does_not_fit_is_refused_with_the_figures(processes, tiny_model):
    message = processes.failure("serve", tiny_model, "--cuda-memory-fraction", 0.001)
    assert "does not fit" in message
    assert "GiB" in message
