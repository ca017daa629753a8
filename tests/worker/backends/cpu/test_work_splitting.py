"""How a real model's layer divides among 64 threads. The tasks are counted, so this needs no such machine."""

import pytest
import torch

from tests.worker.backends.ops.harness import Harness, cpu_device, randn, random_weight
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, NormParams, RopeParams

NUM_THREADS = 64
# Of Llama-3.1-8B's qkv, o and down, and gate_up. The inputs are few, since they do not change the split.
OUT_FEATURES = [6144, 4096, 28672]
IN_FEATURES = 32
HEADS = HeadConfig(num_heads=32, num_kv_heads=8, head_dim=128)


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(cpu_device(NUM_THREADS))


def occupancy(num_tasks):
    """The share of the threads' time that equal tasks fill."""
    return num_tasks / (num_tasks + -num_tasks % NUM_THREADS)


@pytest.mark.parametrize("weight_type", [torch.bfloat16, "int4"], ids=str)
@pytest.mark.parametrize("out_features", [*OUT_FEATURES, 2048])
def test_a_linear_layer_fills_the_threads_and_keeps_its_bits(backend, weight_type, out_features):
    weight = random_weight(weight_type, out_features, IN_FEATURES, group_size=32)
    matrix = backend.pack_matrix(weight, None)
    lone_backend = CpuBackend(cpu_device(1))
    x = randn(256, IN_FEATURES)
    expected = lone_backend.linear(x, lone_backend.pack_matrix(weight, None))
    for num_rows, least_occupancy in [(1, 1), (4, 1), (16, 0.75), (64, 1), (256, 1)]:
        task_counts = backend.count_tasks(lambda num_rows=num_rows: backend.linear(x[:num_rows], matrix))
        assert occupancy(task_counts[-1]) >= least_occupancy
        assert torch.equal(backend.linear(x[:num_rows], matrix), expected[:num_rows])


@pytest.mark.parametrize(("context_len", "num_attention_tasks"), [(100, [8]), (1000, [32, 8])])
def test_decoding_one_stream_has_barriers_only_at_the_products_and_attention(backend, context_len, num_attention_tasks):
    hidden = randn(1, 4096)
    qkv = randn(1, OUT_FEATURES[0])
    matrix = backend.pack_matrix(randn(128, 14336).bfloat16(), None)
    cache = backend.allocate_kv_cache(1, HEADS, "auto")
    batch = Harness(backend, "cpu").batch(num_computed_tokens=[context_len], num_scheduled_tokens=[1])

    def between_products():
        backend.norm(hidden, hidden, NormParams(weight=randn(4096), epsilon=1e-5))
        backend.rope_and_cache(batch, qkv, RopeParams(), cache)
        backend.activate(randn(1, 14336), randn(1, 14336), "silu")

    assert backend.count_tasks(between_products) == []
    assert len(backend.count_tasks(lambda: backend.linear(randn(1, 14336), matrix))) == 1
    attention = AttentionParams(scale=0.1)
    assert backend.count_tasks(lambda: backend.paged_attention(batch, qkv, cache, attention)) == num_attention_tasks
