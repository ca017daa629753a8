"""Tensor parallelism for every model family, with threads standing in for ranks."""

import threading
from dataclasses import replace

import pytest

from tests.models import (
    EXPERT_PARAMETERS,
    FAMILY_SETTINGS,
    exact_cpu_backend,
    loader_for,
    logits_of,
    our_logits,
    save_adapter,
    save_tiny_model,
)
from tests.published import CONFIGS, publish
from tests.servers import at_once
from tokenbus_common.settings import RankSettings
from tokenbus_worker.backends.batch import NO_ADAPTER
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.weights.lora import LoraAdapters

TOKEN_IDS = list(range(0, 330, 11))
BARRIER_TIMEOUT_SECONDS = 30


class OfflineGroup(ParallelGroup):
    """Any rank of any world size, with no sockets."""

    def __init__(self, rank, world_size):
        super().__init__(RankSettings(), "gloo")
        self.rank = rank
        self.world_size = world_size


class ThreadGroup(OfflineGroup):
    """Ranks that exchange their tensors through a shared list."""

    def __init__(self, rank, shared_tensors, barrier):
        super().__init__(rank, world_size=len(shared_tensors))
        self._is_initialized = True
        self._shared_tensors = shared_tensors
        self._barrier = barrier

    def _gather(self, x):
        self._shared_tensors[self.rank] = x.clone()
        self._barrier.wait(BARRIER_TIMEOUT_SECONDS)
        gathered = list(self._shared_tensors)
        self._barrier.wait(BARRIER_TIMEOUT_SECONDS)
        return gathered


def assert_logits_match_a_single_rank(folder, world_size, adapter_index=NO_ADAPTER, **loader_options):
    shared_tensors = [None] * world_size
    barrier = threading.Barrier(world_size)

    def run_rank(rank):
        config, loader = loader_for(folder, exact_cpu_backend(1), **loader_options)
        model = config.build(replace(loader, parallel_group=ThreadGroup(rank, shared_tensors, barrier)))
        return logits_of(model, TOKEN_IDS, adapter_index)

    expected = our_logits(folder, exact_cpu_backend(1), TOKEN_IDS, adapter_index, **loader_options)
    for logits in at_once(run_rank, range(world_size)):
        assert (logits - expected).abs().max() < 1e-2


@pytest.mark.parametrize("model_type", FAMILY_SETTINGS)
def test_a_sharded_model_gives_the_logits_of_a_whole_one(tmp_path, model_type):
    folder = save_tiny_model(tmp_path, model_type, **FAMILY_SETTINGS[model_type])
    assert_logits_match_a_single_rank(folder, world_size=4 if "qwen" in model_type else 2)


def test_shards_may_cut_through_adapters_and_quantization_groups(tmp_path):
    source = save_tiny_model(tmp_path / "source", hidden_size=96, intermediate_size=160, head_dim=16)
    publish(source, tmp_path / "gptq", tmp_path / "dequantized", CONFIGS["gptq-act-order"])
    save_adapter(tmp_path / "adapter", source, target_modules="all-linear")
    adapters = LoraAdapters({"": tmp_path / "adapter"})
    assert_logits_match_a_single_rank(tmp_path / "gptq", world_size=2, adapter_index=0, adapters=adapters)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe"])
def test_shards_may_cut_through_an_adapter_on_experts(tmp_path, model_type):
    folder = save_tiny_model(tmp_path / "model", model_type, **FAMILY_SETTINGS[model_type])
    save_adapter(tmp_path / "adapter", folder, target_modules="all-linear", target_parameters=EXPERT_PARAMETERS)
    adapters = LoraAdapters({"": tmp_path / "adapter"})
    assert_logits_match_a_single_rank(folder, world_size=2, adapter_index=0, adapters=adapters)


@pytest.mark.parametrize("world_size", range(1, 10))
def test_every_query_head_is_on_one_rank_together_with_its_kv_head(world_size):
    all_query_heads = []
    for rank in range(world_size):
        query_heads, kv_heads = OfflineGroup(rank, world_size).shard_heads(num_heads=9, num_kv_heads=3)
        assert sorted({head // 3 for head in query_heads}) == list(kv_heads)
        assert len(query_heads) % len(kv_heads) == 0
        all_query_heads += query_heads
    assert all_query_heads == list(range(9))
