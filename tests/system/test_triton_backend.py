"""Models that are served on the triton backend: against `reference`, and with --deterministic against themselves."""

import pytest
import torch

from tests.models import FAMILY_SETTINGS, TINY, cpu, our_logits, save_tiny_model
from tests.servers import at_once
from tests.system import served_checks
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
PROMPT_LENS = [5, 16, 33, 200, 700] * 2 if HAS_GPU else [3, 15, 40]
NUM_REPLY_TOKENS = 32 if HAS_GPU else 4
NUM_STREAM_TOKENS = 2000 if HAS_GPU else 8
REPETITION_PENALTY = 1.3
DTYPE = "bfloat16" if HAS_GPU else "float16"  # the interpreter multiplies bfloat16 wrongly
# Most steps are padded, and those of the longest prompts are too large for a graph.
WITH_GRAPHS = f"--cuda-graphs 4,16 --cuda-graph-tokens {64 if HAS_GPU else 16}"
WITHOUT_GRAPHS = "--cuda-graphs 0"
# At these widths a matmul would be split differently for different numbers of rows.
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "initializer_range": 0.02,
}


def serve(processes, folder, flags):
    """Many tests share the GPU, so the server claims neither the GPU nor its free memory."""
    device_flags = "--device cuda:0 --max-batch-tokens 256" if HAS_GPU else "--device cpu --max-batch-tokens 32"
    flags += f" {device_flags} --backend triton --kv-cache-tokens 16384 --max-batch-size 16"
    server = processes.gateway("serve", folder, *flags.split()).ready()
    server.http.timeout = 600  # for the interpreter
    return server


def assert_greedy_under_reference(folder, prompt, output, tolerance):
    """Every output token has the highest logit under `reference`, or is within the tolerance of it."""
    all_logits = our_logits(folder, ReferenceBackend(cpu(), torch.float32), prompt + output)
    for index, token_id in enumerate(output):
        logits = all_logits[len(prompt) + index - 1]
        seen = prompt + output[:index]
        logits[seen] = torch.minimum(logits[seen] / REPETITION_PENALTY, logits[seen] * REPETITION_PENALTY)
        assert logits.max() - logits[token_id] < tolerance


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_deterministic_streams_outlive_their_worker(processes, tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    server = serve(processes, folder, f"--dtype {DTYPE} {WITH_GRAPHS} --deterministic --recovery-timeout 600")
    served_checks.assert_same_text_after_a_kill(server, NUM_STREAM_TOKENS)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        *(pytest.param(family, {}, id=family) for family in ("llama", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text")),
        pytest.param("llama", WIDE, id="wide-llama", marks=needs_gpu),
    ],
)
def test_deterministic_bits_are_the_same_alone_batched_cached_and_scored(processes, tmp_path, family, sizes):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family] | sizes)
    server = serve(processes, folder, f"--dtype {DTYPE} {WITH_GRAPHS} --deterministic")
    served_checks.assert_same_bits_alone_batched_cached_and_scored(server, PROMPT_LENS, NUM_REPLY_TOKENS)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("graph_flags", [WITH_GRAPHS, WITHOUT_GRAPHS], ids=["graphs", "eager"])
def test_a_served_family_has_the_logprobs_of_the_reference_backend(processes, tmp_path, graph_flags, family):
    dtype = getattr(torch, DTYPE)
    folder = save_tiny_model(tmp_path / "model", family, dtype, **FAMILY_SETTINGS[family])
    server = serve(processes, folder, f"--dtype {DTYPE} {graph_flags}")
    served_checks.assert_logprobs_match_reference(server, folder, dtype, PROMPT_LENS, NUM_REPLY_TOKENS)


@pytest.mark.parametrize(
    ("dtype", "graph_sizes", "tolerance"),
    [
        ("float32", "4,16", 0.01),  # most batches are padded
        pytest.param("bfloat16", "1,2,4,8,16", 0.3, marks=needs_gpu),
    ],
)
def test_served_tokens_are_those_of_the_reference_backend(processes, tmp_path, dtype, graph_sizes, tolerance):
    folder = save_tiny_model(tmp_path / "model", "qwen3")
    server = serve(processes, folder, f"--dtype {dtype} --cuda-graphs {graph_sizes}")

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
    num_workers = torch.cuda.device_count() + 1
    message = processes.failure("serve", tiny_model, "--workers", num_workers, "--kv-cache-tokens", 4096)
    assert "more worker processes than GPUs" in message


@needs_gpu
def test_a_model_that_does_not_fit_is_refused_with_the_figures(processes, tiny_model):
    message = processes.failure("serve", tiny_model, "--device", "cuda:0", "--cuda-memory-fraction", 0.001)
    assert "does not fit" in message
    assert "GiB" in message
