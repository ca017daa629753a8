"""Padded graphs of steps that mix prefill and decode."""

import itertools

import pytest
import torch

from tests.models import FAMILY_SETTINGS, save_tiny_model
from tests.worker.backends.ops.harness import HAS_GPU, cpu_device
from tests.worker.steps import TOKEN_IDS, make_step, new_sequence, runner_for
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.batching.graphs import MAX_MIXED_SIZE_STEP, GraphSizes
from tokenbus_worker.devices import open_device


@pytest.mark.parametrize("max_tokens", [1, 16, 100, 2048, 16384])
def test_the_sizes_end_at_the_limit_and_pad_little(max_tokens):
    sizes = GraphSizes([1], max_tokens).mixed()
    assert sizes[-1] == max_tokens
    for smaller, larger in itertools.pairwise([0, *sizes]):
        assert 0 < larger - smaller <= min(max(16, smaller // 8), MAX_MIXED_SIZE_STEP)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_moe_text", "granitemoehybrid", "deepseek_v3"])
def test_a_padded_mixed_step_gives_the_logits_of_an_eager_one(tmp_path, model_type):
    triton = pytest.importorskip("tokenbus_worker.backends.triton")
    folder = save_tiny_model(tmp_path, model_type, **FAMILY_SETTINGS[model_type])
    device = open_device(WorkerSettings(device="cuda:0")) if HAS_GPU else cpu_device()

    def run_steps(**graph_options):
        """Returns the logits of a decode beside a prefill, and how many forward passes ran on padded batches."""
        backend = triton.TritonBackend(device, torch.float32)
        capture = backend.capture
        replays = []

        def counting_capture(forward):
            replay = capture(forward)
            return lambda: replays.append(1) or replay()

        backend.capture = counting_capture
        runner = runner_for(folder, backend, device=device, **graph_options)
        runner.compute(make_step({0: 2}, [new_sequence(0, TOKEN_IDS[:3])]))
        return runner.compute(make_step({0: 1, 1: 3}, [new_sequence(1, TOKEN_IDS[5:8])])), len(replays)

    expected, _ = run_steps()
    logits, num_replays = run_steps(graph_sizes=[1], max_mixed_tokens=6)
    assert num_replays == 2
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
