"""A sample of `make gpu-compile-check`, and the proof that its checks find planted faults."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu import compile_check, planted
from tests.gpu.cases import CASES
from tests.gpu.serving import serve_case
from tests.gpu.sync_check import SyncError

COMMON_FEATURES = {"logprobs", "prompt_logprobs", "swaps_out", "swaps_in"}


@pytest.fixture(scope="module")
def pool():
    """A process in which Triton's interpreter is off."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()  # The first task starts the process.
        yield pool


@pytest.mark.parametrize(
    ("case_name", "capability", "features"),
    [
        ("qwen3-ngram", 90, COMMON_FEATURES | {"grammar", "num_draft_tokens"}),
        ("qwen3.5", 80, COMMON_FEATURES | {"state_copies"}),
        ("gemma3-images", 90, COMMON_FEATURES | {"image_ids"}),
        pytest.param("qwen3-vl-images", 90, {"image_ids", "num_draft_tokens"}, marks=pytest.mark.slow),
        pytest.param("qwen3-vl-images-deterministic", 90, {"image_ids"}, marks=pytest.mark.slow),
        pytest.param("qwen3-fp8", 89, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("bert", 100, {"embeddings"}, marks=pytest.mark.slow),
        pytest.param("qwen3-moe", 90, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("gpt-oss", 90, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("gemma4", 90, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("deepseek", 90, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("granite-mamba", 90, COMMON_FEATURES | {"state_copies"}, marks=pytest.mark.slow),
        pytest.param("llama-adapter-slots", 90, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("llama-adapter", 90, COMMON_FEATURES, marks=pytest.mark.slow),
        pytest.param("qwen3-draft-model", 90, COMMON_FEATURES | {"num_draft_tokens"}, marks=pytest.mark.slow),
    ],
)
def test_no_step_waits_for_the_device_or_compiles(pool, case_name, capability, features):
    served = pool.submit(serve_and_drop_kernels, case_name, capability).result()
    assert served.late_kernels == []
    assert features <= served.features
    assert {1, 8192} <= served.step_sizes


def serve_and_drop_kernels(case_name, capability):
    """This process has interpreted kernels, which cannot stand for those of the other."""
    served = serve_case(CASES[case_name], capability, num_random_waves=12)
    assert served.kernels
    served.kernels.clear()
    return served


def test_a_kernel_that_the_warm_up_misses_is_found(pool):
    late_kernels = pool.submit(planted.serve_with_no_warm_up).result()
    assert any(kernel.startswith("norm_kernel(") for kernel in late_kernels)


def test_a_step_that_copies_from_the_host_is_found(pool):
    with pytest.raises(SyncError, match="copies its index"):
        pool.submit(planted.serve_with_index_from_host).result()


def test_a_grid_beyond_the_limit_is_found(pool):
    with pytest.raises(AssertionError, match="CUDA refuses"):
        pool.submit(planted.matmul_faults, 90, num_programs=65536).result()


@pytest.mark.parametrize(
    ("capability", "options", "fault"),
    [
        (90, {"num_warps": 2, "depth": 16}, "no wgmma"),
        (80, {"dtype": torch.float32, "rows": 16, "depth": 16}, "no tensor-core instruction"),
        pytest.param(80, {"dtype": torch.float32, "rows": 16}, "does not run on the tensor", marks=pytest.mark.slow),
        pytest.param(80, {"rows": 128, "num_warps": 1, "depth": 16}, "spills", marks=pytest.mark.slow),
        pytest.param(89, {"depth": 128, "num_stages": 6}, "shared memory", marks=pytest.mark.slow),
    ],
)
def test_a_fault_in_the_machine_code_is_found(pool, capability, options, fault):
    faults = pool.submit(planted.matmul_faults, capability, **options).result()
    assert fault in " ".join(faults)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_a_sound_matmul_has_no_fault(pool, capability):
    assert pool.submit(planted.matmul_faults, capability).result() == []


def test_a_sample_of_the_kernels_compiles_with_no_fault(pool):
    assert pool.submit(check_sample).result() == []


def check_sample():
    options = ["--model", "bert", "--card", "90", "--kernel", "paged_attention*", "--waves", "0"]
    with ThreadPoolExecutor(1) as same_process:
        return list(compile_check.check(compile_check.parse_arguments(options), same_process))
