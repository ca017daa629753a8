"""Each family's slices, with threads for ranks."""

import threading
from dataclasses import replace

import pytest

from tests.models import FAMILY_SETTINGS, cpu, loader_for, logits_of, our_logits, save_adapter, save_tiny_model
from tests.published import CONFIGS, publish
from tests.servers import at_once
from tokenbus_common.settings import RankSettings
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.weights.lora import LoraAdapters

TOKENS = list(range(0, 330, 11))


class ThreadRanks(ParallelGroup):
    def __init__(self, rank, parts, barrier):
        super().__init__(RankSettings(), "gloo")
        self.rank, self.world_size, self._met, self.parts, self.barrier = rank, len(parts), True, parts, barrier

    def _gather(self, x):
        self.parts[self.rank] = x.clone()
        self.barrier.wait(30)
        gathered = list(self.parts)
        self.barrier.wait(30)
        return gathered


def assert_like_one_rank(folder, size, adapter=-1, **options):
    parts, barrier = [None] * size, threading.Barrier(size)

    def run(rank):
        family, loader = loader_for(folder, CpuBackend(cpu(1)), **options)
        return logits_of(family.build(replace(loader, ranks=ThreadRanks(rank, parts, barrier))), TOKENS, adapter)

    whole = our_logits(folder, CpuBackend(cpu(1)), TOKENS, adapter, **options)
    for logits in at_once(run, range(size)):
        assert (logits - whole).abs().max() < 1e-2


@pytest.mark.parametrize("family", FAMILY_SETTINGS)
def test_slices_add_up_to_the_whole(tmp_path, family):
    assert_like_one_rank(save_tiny_model(tmp_path, family, **FAMILY_SETTINGS[family]), 4 if "qwen" in family else 2)


def test_adapters_and_quantized_groups_are_cut_anywhere(tmp_path):
    source = save_tiny_model(tmp_path / "source", hidden_size=96, intermediate_size=160, head_dim=16)
    publish(source, tmp_path / "published", tmp_path / "twin", CONFIGS["gptq-act-order"])
    save_adapter(tmp_path / "adapter", source, target_modules="all-linear")
    assert_like_one_rank(tmp_path / "published", 2, 0, adapters=LoraAdapters({"": tmp_path / "adapter"}))


@pytest.mark.parametrize("size", range(1, 10))
def test_ranks_share_every_query_head_out_once_each_with_its_kv_head(size):
    ranks, taken = ParallelGroup(RankSettings(), "gloo"), []
    for ranks.rank in range(size):
        ranks.world_size = size
        queries, kv = ranks.shard_heads(9, 3)
        assert sorted({head // 3 for head in queries}) == list(kv)
        assert len(queries) % len(kv) == 0
        taken += queries
    assert taken == list(range(9))
