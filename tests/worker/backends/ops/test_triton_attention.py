"""Attention on the triton backend: its plan of splits, padded batches, and a row's bits on a deterministic target."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from tests.worker.backends.ops.harness import HAS_GPU, cpu_device, randn
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, KVCache
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.devices import open_device

pytest.importorskip("triton")

from tokenbus_worker.backends.triton import TritonBackend, attention_plan
from tokenbus_worker.backends.triton.attention_launch import plan_attention
from tokenbus_worker.backends.triton.attention_tiling import attention_tilings

pytestmark = pytest.mark.gpu

DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
TOLERANCE = 2e-2 if HAS_GPU else 4e-3  # of a row's relative error
H100_SMS = 132
LLAMA_HEADS = HeadConfig(32, 8, 128)
FREED_BLOCK = 0  # It holds NaNs.


@dataclass(frozen=True)
class Case:
    heads: HeadConfig
    kv_cache_dtype: str = "auto"
    sliding_window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


SMALL_CASES = {
    "plain": Case(HeadConfig(3, 1, 32)),
    "window-and-sinks": Case(HeadConfig(4, 2, 64), sliding_window=150, has_sinks=True),
    "fp8-and-softcap": Case(HeadConfig(2, 1, 128), "fp8", softcap=5.0),
    "latent-in-int8": Case(HeadConfig(5, 1, 72, is_latent=True), "int8"),
}
# The interpreter is too slow for these.
REAL_CASES = {
    "llama": Case(LLAMA_HEADS),
    "gpt-oss": Case(HeadConfig(64, 8, 64), sliding_window=128, has_sinks=True),
    "deepseek": Case(HeadConfig(128, 1, 576, is_latent=True)),
}
CASES = SMALL_CASES | (REAL_CASES if HAS_GPU else {})
EACH_CASE = [
    pytest.param(case, id=name, marks=[] if name == "plain" else pytest.mark.slow) for name, case in CASES.items()
]


def triton_backend(is_deterministic=False, num_sms=None):
    device = open_device(WorkerSettings(device="cuda:0")) if HAS_GPU else cpu_device()
    backend = TritonBackend(device, DTYPE, is_deterministic)
    backend.target = replace(backend.target, num_sms=num_sms or backend.target.num_sms)
    return backend


def make_batch(spans, block_tables, place):
    """A span is a sequence's first position and number of rows. Sequence i has slot i."""
    first_positions, query_lens = np.array(spans).T
    slots = np.arange(len(spans))
    packed = torch.from_numpy(pack_batch(slots, first_positions, query_lens, slots, slots)).to(place)
    tables = block_tables.to(place)
    return Batch.from_packed(packed, int(query_lens.sum()), len(spans), tables, tables, has_empty_seqs=0 in query_lens)


class Context:
    """One random text's queries and KV cache. Every sequence of a batch is a span of it."""

    def __init__(self, case, num_positions):
        torch.manual_seed(0)
        heads = case.heads
        self.case = case
        self.queries = randn(num_positions, heads.q_size)
        self.sinks = 4 + randn(heads.num_heads) if case.has_sinks else None
        self.block_table = 1 + torch.randperm(num_positions // BLOCK_SIZE + 1, dtype=torch.int32)
        shape = (len(self.block_table) + 1, heads.num_kv_heads, BLOCK_SIZE, heads.head_dim)
        self.keys, self.values = randn(*shape), randn(*shape)
        self.scales = None
        if case.kv_cache_dtype == "auto":
            self.keys[FREED_BLOCK] = self.values[FREED_BLOCK] = torch.nan
        else:
            self.keys, self.values = (self._codes(tensor * 20) for tensor in (self.keys, self.values))
            self.scales = (torch.rand(*shape[:2], 2, BLOCK_SIZE) + 0.5) / 20
            self.scales[FREED_BLOCK] = torch.nan
        if heads.is_latent:
            self.values = self.keys
            if self.scales is not None:
                self.scales[:, :, 1] = self.scales[:, :, 0]

    def _codes(self, tensor):
        if self.case.kv_cache_dtype == "fp8":
            return tensor.to(torch.float8_e4m3fn).view(torch.uint8)
        return tensor.clamp(-127, 127).to(torch.int8)

    def attend(self, backend, spans):
        case = self.case
        place = backend.device.place
        block_tables = self.block_table.repeat(len(spans), 1)
        for block_table, (first_position, _) in zip(block_tables, spans, strict=True):
            window_start = max(0, first_position + 1 - case.sliding_window) if case.sliding_window else 0
            block_table[: window_start // BLOCK_SIZE] = FREED_BLOCK
        kv_dtype = backend.dtype if self.scales is None else self.keys.dtype
        scales, sinks = (None if tensor is None else tensor.to(place) for tensor in (self.scales, self.sinks))
        cache = KVCache(self.keys.to(place, kv_dtype), self.values.to(place, kv_dtype), case.heads, scales)
        params = AttentionParams(case.heads.head_dim**-0.5, case.sliding_window, case.softcap, sinks)
        queries = torch.cat([self.queries[start : start + length] for start, length in spans]).to(place, backend.dtype)
        return backend.paged_attention(make_batch(spans, block_tables, place), queries, cache, params).cpu()

    def assert_matches_reference(self, actual, spans):
        expected = self.attend(ReferenceBackend(cpu_device(), torch.float32), [span for span in spans if span[1]])
        assert ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE


@pytest.mark.parametrize("case", EACH_CASE)
def test_a_padded_mixed_step_with_long_contexts_matches_the_reference(case):
    context = Context(case, 700)
    spans = [(690, 1), (3, 1), (500, 45), (600, 3), (0, 1), (0, 0), (0, 0)]
    context.assert_matches_reference(context.attend(triton_backend(num_sms=16), spans), spans)


@pytest.mark.parametrize("case", EACH_CASE)
def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_any_chunk(case):
    """With one multiprocessor a chunk merges its own segments. With many, they are splits."""
    context = Context(case, 1100)
    unsplit = triton_backend(is_deterministic=True, num_sms=1)
    split = triton_backend(is_deterministic=True, num_sms=16)
    first = 1000
    expected = context.attend(unsplit, [(first, 90)])
    context.assert_matches_reference(expected, [(first, 90)])

    assert torch.equal(context.attend(split, [(first + 89, 1)]), expected[89:])
    mixed = context.attend(split, [(0, 5), (first + 23, 1), (first + 17, 30), (0, 0)])
    assert torch.equal(mixed[5:6], expected[23:24])
    assert torch.equal(mixed[6:], expected[17:47])


@pytest.mark.slow
def test_the_bits_stay_the_same_where_segments_grow():
    context = Context(SMALL_CASES["plain"], 18_000)
    spans = [(17_990, 1)]
    unsplit = context.attend(triton_backend(is_deterministic=True, num_sms=1), spans)
    context.assert_matches_reference(unsplit, spans)
    assert torch.equal(context.attend(triton_backend(is_deterministic=True, num_sms=16), spans), unsplit)


def planned_ranges(spans, is_deterministic, is_prefill=False):
    """The plan for Llama's heads on an H100: each work item's slot and KV range, and how many of them are splits."""
    backend = triton_backend(is_deterministic, H100_SMS)
    batch = make_batch(spans, torch.zeros(1, 1, dtype=torch.int32), backend.device.place)
    decode_tiling, prefill_tiling = attention_tilings(LLAMA_HEADS, DTYPE.itemsize, False, backend.target)
    tiling = prefill_tiling if is_prefill else decode_tiling
    query_lens = range(1, max(length for _, length in spans) + 1)
    plan = plan_attention(batch, query_lens, LLAMA_HEADS, AttentionParams(1.0), tiling, backend.target)
    header, *entries = plan.entries.tolist()
    num_items = header[attention_plan.NUM_ITEMS.value]
    num_splits = header[attention_plan.NUM_SPLIT_ITEMS.value]
    assert num_items <= plan.max_items
    assert num_splits <= plan.max_split_items
    assert header[attention_plan.NUM_MERGES.value] <= plan.max_merges
    fields = [attention_plan.SLOT.value, attention_plan.KV_START.value, attention_plan.KV_END.value]
    return [tuple(entry[field] for field in fields) for entry in entries[:num_items]], num_splits


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_one_long_context_among_short_ones_spreads_over_the_gpu(is_deterministic):
    spans = [(200, 1)] * 4 + [(99_999, 1)] + [(200, 1)] * 4
    items, num_splits = planned_ranges(spans, is_deterministic)

    slots, starts, ends = zip(*items[:num_splits], strict=True)
    assert set(slots) == {4}
    assert num_splits * LLAMA_HEADS.num_kv_heads >= 2 * H100_SMS
    assert (*starts, 100_000) == (0, *ends)
    assert items[num_splits:] == [(slot, 0, 201) for slot in range(9) if slot != 4]


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_long_prefill_writes_no_partial_results(is_deterministic):
    _, num_splits = planned_ranges([(20_000, 4096)], is_deterministic, is_prefill=True)
    assert num_splits == 0


def test_segments_that_do_not_all_fit_go_to_the_longest_context():
    items, num_splits = planned_ranges([(30_000, 1)] * 6 + [(200_000, 1)], is_deterministic=True)
    assert {slot for slot, _, _ in items[:num_splits]} == {6}


@pytest.mark.slow
def test_a_plan_reaches_past_the_first_block_of_sequences():
    spans = [(9, 1), *[(0, 0)] * 300, (5000, 1), (19, 1), (0, 0)]
    items, num_splits = planned_ranges(spans, is_deterministic=False)
    assert {slot for slot, _, _ in items[:num_splits]} == {301}
    assert items[num_splits:] == [(0, 0, 10), (302, 0, 20)]
