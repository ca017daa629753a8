"""Each kernel of each backend against `reference`, which runs on the CPU in fp32."""

import numpy as np
import pytest
import torch

from tests.models import cpu
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets
from tokenbus_worker.backends.interface import Heads, Rotation
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.batch import Batch, pack
from tokenbus_worker.devices import open_device
from tokenbus_worker.rope import Default

GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # the cpu backend's cache is fp16
TRITON_TYPES = [torch.float32, torch.float16, *[torch.bfloat16] * GPU]
KINDS = ["avx2", "portable", *(pytest.param(each, marks=pytest.mark.gpu, id=f"triton-{each}") for each in TRITON_TYPES)]


class Bench:
    def __init__(self, backend, place):
        self.backend, self.place = backend, place

    def put(self, tensor):
        return None if tensor is None else tensor.to(self.place, self.backend.dtype, copy=True)

    def batch(self, memory, computed, counts):
        packed = torch.from_numpy(pack(np.arange(len(counts)), np.array(computed), np.array(counts))).to(self.place)
        memory = memory.to(self.place)
        return Batch.over(packed, sum(counts), len(counts), memory[:, :1024], memory[:, 1024:])


@pytest.fixture(scope="module", params=KINDS)
def ours(request):
    if isinstance(request.param, str):
        if request.param not in instruction_sets():
            pytest.skip(f"this CPU has no {request.param}")
        return Bench(CpuBackend(cpu(3), request.param), "cpu")
    triton = pytest.importorskip("tokenbus_worker.backends.triton")
    device = open_device(WorkerSettings(device="cuda:0")) if GPU else cpu()
    return Bench(triton.TritonBackend(device, request.param), device.place)


@pytest.fixture
def oracle():
    torch.manual_seed(0)
    return Bench(ReferenceBackend(cpu(), torch.float32), "cpu")


def noise(*shape):
    return torch.randn(shape).bfloat16().float()  # exact in every type


def assert_close(got, expected, ours):
    errors = (got.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
    assert got.shape == expected.shape
    assert errors.max() < TOLERANCE[ours.backend.dtype]


@pytest.mark.parametrize("weight_type", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_linear(ours, oracle, weight_type):
    for rows, inputs, outputs, biased in [
        (1, 7, 3, 1),
        (2, 64, 64, 0),
        (5, 70, 130, 1),
        (13, 1500, 65, 1),
        (200, 33, 77, 0),
    ]:
        x, weight, bias = (
            noise(rows, inputs),
            noise(outputs, inputs).to(weight_type),
            noise(outputs) if biased else None,
        )
        got, expected = (each.backend.linear(each.put(x), each.backend.matrix(weight, bias)) for each in (ours, oracle))
        assert_close(got, expected, ours)


def test_embedding_gives_zeros_for_the_tokens_of_other_ranks(ours, oracle):
    weight, memory = noise(50, 21).bfloat16(), torch.arange(1088, dtype=torch.int32)[None]
    got = ours.backend.embed(ours.batch(memory, [0], [70]), ours.backend.matrix(weight, None), 10)
    assert torch.equal(got.float().cpu(), torch.cat([torch.zeros(10, 21), weight.float(), torch.zeros(10, 21)]))


@pytest.mark.parametrize("adds", [False, True])
def test_norm(ours, oracle, adds):
    residual, update, weight = noise(9, 1001), noise(9, 1001) if adds else None, noise(1001)
    sums = [each.put(residual) for each in (ours, oracle)]
    got, expected = (
        each.backend.norm(total, each.put(update), each.put(weight), 1e-5)
        for each, total in zip((ours, oracle), sums, strict=True)
    )
    assert_close(got, expected, ours)
    assert_close(*sums, ours)


def test_activation(ours, oracle):
    x = noise(5, 2 * 1101) * 4
    x[0, :2] = torch.tensor([-200.0, 200.0])
    assert_close(ours.backend.activate(ours.put(x)), oracle.backend.activate(oracle.put(x)), ours)


@pytest.mark.parametrize(
    ("heads", "head_norms"), [(Heads(6, 2, 24), True), (Heads(2, 2, 128), False), (Heads(17, 1, 80), False)], ids=str
)
def test_attention_over_ragged_batches_and_block_edges(ours, oracle, heads, head_norms):
    longest = 70 if ours.backend.name == "triton" and not GPU else 270  # past a split; the interpreter is slow
    steps = [[1, 15, 16, longest], [1, 1, 1, 1], [31, 1, 17, 3], [1, 1, 1, 1], [1], [2]]
    memory = torch.zeros(4, 1088, dtype=torch.int32)
    memory[:, 1024:1044] = torch.randperm(80).view(4, 20)
    angles = Default(rope_type="default").angles(heads.size, 320)
    scales = [noise(heads.size) if head_norms else None for _ in "qk"]
    caches = {each: each.backend.cache(80, heads) for each in (ours, oracle)}
    caches[ours].keys.fill_(99)  # what other sequences have left must not show
    caches[ours].values.fill_(99)
    memory, computed = memory.flip(0), np.zeros(4, int)
    for counts in (each[::-1] for each in steps):  # the long sequence first, so that it goes on alone at the end
        qkv, results = noise(sum(counts), (heads.queries + 2 * heads.kv) * heads.size), []
        for each, cache in caches.items():
            batch, own = each.batch(memory, computed[: len(counts)], counts), each.put(qkv)
            each.backend.rotate_and_store(
                batch, own, Rotation(angles.to(each.place), *map(each.put, scales), 1e-6), cache
            )
            results.append(each.backend.attend(batch, own, cache, heads.size**-0.5))
        assert_close(*results, ours)
        computed[: len(counts)] += counts


def test_sampling(ours, oracle):
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.8, 0), (1.5, 0, 1, 0.05), (0.9, 300, 0.6, 0.01)]
    draws = torch.tensor([(*each, uniform) for each in settings for uniform in (0, 0.31, 0.77)])
    logits = torch.randn(len(draws), 9001) * 4
    logits[:, ::7] = -torch.inf
    logits[0, [8500, 20]] = 30  # of equals, the first
    got = ours.backend.sample(logits.to(ours.place), draws.to(ours.place))
    assert got.tolist() == oracle.backend.sample(logits, draws).tolist()


def test_sampling_stays_within_the_kept_tokens_at_the_end_of_the_range(ours):
    logits = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    draws = torch.tensor([(1, 3, 1, 0, 1 - 2**-24)] * 8)
    got = ours.backend.sample(logits.to(ours.place), draws.to(ours.place))
    assert got.tolist() == logits.topk(3).indices.max(dim=1).values.tolist()


def test_logits_that_are_not_numbers_still_give_a_token(ours):
    logits, draws = torch.full((2, 1000), torch.nan), torch.tensor([(0, 0, 1, 0, 0), (1, 5, 0.5, 0, 0.5)])
    assert all(0 <= token < 1000 for token in ours.backend.sample(logits.to(ours.place), draws.to(ours.place)).tolist())
