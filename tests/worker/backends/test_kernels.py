"""Each operation of each backend against `reference`, which runs on the CPU in fp32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.interface import AttentionParams, DeltaNetParams, HeadConfig, NormParams, RopeParams
from tokenbus_worker.backends.reference import ACTIVATIONS, ReferenceBackend
from tokenbus_worker.devices import open_device
from tokenbus_worker.weights.quantization.weight import QuantizedWeight

GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # the cpu backend's cache is fp16
KV_SLACK = {"auto": 0, "int8": 8e-3, "fp8": 4e-2}  # a key on the edge between two codes may take either
TRITON_TYPES = [torch.float16, *[torch.float32, torch.bfloat16] * GPU]  # the interpreter has time for one
KINDS = [
    "avx512",
    "avx2",
    "neon",
    "portable",
    *(pytest.param(each, marks=pytest.mark.gpu, id=f"triton-{each}") for each in TRITON_TYPES),
]
STEPS = [[19, 1, 2, 35], [1, 1, 1, 1], [2, 5, 1], [1]]  # rows of each sequence, for the layers with a state


class Bench:
    def __init__(self, backend, place):
        self.backend, self.place = backend, place
        self.interpreted = backend.name == "triton" and not GPU  # and so too slow for long inputs

    def put(self, tensor, margin=3):
        """Activations, as some of the columns of a tensor whose others must not show."""
        if tensor is None:
            return None
        wide = torch.nn.functional.pad(tensor, (margin, margin), value=torch.nan).to(self.place, self.backend.dtype)
        return wide[:, margin : margin + tensor.shape[1]]

    def keep(self, tensor):
        """Anything else, in its own type."""
        return None if tensor is None else tensor.to(self.place, copy=True)

    def batch(self, computed, counts, memory=None):
        slots = np.arange(len(counts))
        packed = pack_batch(
            slots, np.array(computed[: len(counts)]), np.array(counts), np.full_like(slots, -1), 4 - slots
        )
        memory = self.keep(torch.zeros(4, 1088, dtype=torch.int32) if memory is None else memory)
        return Batch.from_packed(
            self.keep(torch.from_numpy(packed)), sum(counts), len(counts), memory[:, :1024], memory[:, 1024:]
        )


def cpu(threads=2):
    return open_device(WorkerSettings(device="cpu", threads=threads))


@pytest.fixture(scope="module", params=KINDS)
def ours(request):
    if isinstance(request.param, str):
        from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets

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


@pytest.fixture
def agree(ours, oracle):
    """Runs an operation on both benches, and compares the result, or each of a tuple of them, row by row."""

    def compare(operation, slack=0):
        results = [operation(each) for each in (ours, oracle)]
        for got, expected in zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True):
            assert got.shape == expected.shape
            assert got.dtype == expected.dtype or got.dtype == ours.backend.dtype
            errors = (got.float().cpu() - expected).norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-9)
            assert errors.max() < TOLERANCE[ours.backend.dtype] + slack

    return compare


def noise(*shape):
    return torch.randn(shape).bfloat16().float()  # exact in every type


def weight_of(kind, outputs, inputs, group_size=None, shuffled=False):
    if isinstance(kind, torch.dtype):
        return noise(outputs, inputs).to(kind)
    groups = -(-inputs // group_size) + shuffled
    shape, scales = (outputs, groups * group_size), torch.rand(outputs, groups) + 0.1
    sources = (torch.randperm(shape[1]) - (shape[1] - inputs)).clamp(min=-1).int() if shuffled else None
    if kind == "fp8":
        codes = torch.randint(127, shape) + 128 * torch.randint(2, shape)  # all but the two that are not numbers
        return QuantizedWeight(kind, codes.byte(), scales / 100, None, inputs, sources)
    levels = {"int4": 16, "int8": 256}[kind]
    zeros = (torch.rand(outputs, groups) * levels).half()
    return QuantizedWeight(kind, torch.randint(levels, shape).byte(), (scales / levels).half(), zeros, inputs, sources)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "biased"),
    [(1, 7, 3, 1), (2, 64, 64, 0), (5, 70, 130, 1), (13, 1500, 65, 1), (200, 33, 77, 0)],
)
def test_linear(agree, kind, rows, inputs, outputs, biased):
    x, weight, bias = noise(rows, inputs), weight_of(kind, outputs, inputs), noise(outputs) if biased else None
    agree(lambda on: on.backend.linear(on.put(x), on.backend.pack_matrix(weight, bias)))


@pytest.mark.parametrize(("zeros", "compacted"), [(0.003, True), (0.5, False)])
def test_compact_weights_give_the_bits_of_whole_ones(monkeypatch, zeros, compacted):
    from tokenbus_worker.backends import cpu as module

    weights = [(noise(150, 700) * (torch.rand(150, 700) > zeros)).bfloat16() for _ in range(2)]
    weights[1][3, :5] = torch.tensor([300, -1e-30, -0.0, 1e-40, -2e-5])
    weights[1][128:] *= 1e-36  # so small that there is no base
    choices, indices = torch.tensor([1, 0] * 20, dtype=torch.int32), torch.arange(150, dtype=torch.int32)
    for instruction_set in module.instruction_sets():
        monkeypatch.setattr(f"{module.__name__}._{instruction_set}.compact_pays", lambda: True)
        backend = module.CpuBackend(cpu(), instruction_set)
        small, whole = backend.pack_stack(weights), backend.pack_stack([each.float() for each in weights])
        assert (small.weight.dtype == torch.uint8) == compacted
        for x in (noise(rows, 700) for rows in (1, 4, 9, 40)):
            got, expected = (backend.grouped_linear(x, each, choices[: len(x)]) for each in (small, whole))
            assert torch.equal(got, expected)
        assert torch.equal(backend.embed(indices, backend.pack_matrix(weights[1], None)), weights[1].float())


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group_size", "shuffled", "biased"),
    [(1, 7, 9, 16, 0, 1), (2, 256, 64, 128, 0, 0), (5, 70, 130, 32, 1, 1), (13, 1100, 33, 64, 0, 1),
     (70, 40, 77, 16, 0, 0), (3, 600, 17, 128, 1, 0)],
)  # fmt: skip
def test_coded_linear(agree, kind, rows, inputs, outputs, group_size, shuffled, biased):
    x, bias = noise(rows, inputs), noise(outputs) if biased else None
    x[1:2, :group_size] = 0  # a group with no largest activation to scale by
    weight = weight_of(kind, outputs, inputs, group_size, shuffled)
    agree(lambda on: on.backend.linear(on.put(x), on.backend.pack_matrix(weight, bias)))


@pytest.mark.parametrize("kind", [torch.bfloat16, "int4"], ids=str)
def test_logits_are_in_fp32(agree, ours, kind):
    x, weight, bias = noise(3, 600), weight_of(kind, 50, 600, 32), noise(50)
    agree(lambda on: on.backend.logits(on.put(x), on.backend.pack_matrix(weight, bias)))
    assert ours.backend.logits(ours.put(x[:1]), ours.backend.pack_matrix(weight, None)).dtype == torch.float32


def test_tokens(ours):
    memory = torch.arange(2 * 1088, dtype=torch.int32).view(2, -1)
    assert ours.backend.gather_token_ids(ours.batch([5, 0], [1, 2], memory)).tolist() == [5, 1088, 1089]


@pytest.mark.parametrize(
    ("kind", "group_size", "shuffled"),
    [(torch.bfloat16, None, False), ("int4", 16, False), ("int4", 32, True), ("int8", 128, False), ("fp8", 64, True)],
    ids=str,
)
def test_embedding_gives_zeros_for_the_tokens_of_other_ranks(agree, kind, group_size, shuffled):
    weight = weight_of(kind, 50, 141, group_size, shuffled)
    indices = torch.tensor([0, 9, 10, 43, 59, 60], dtype=torch.int32)
    agree(lambda on: on.backend.embed(on.keep(indices), on.backend.pack_matrix(weight, None), 10, 2.5))


@pytest.mark.parametrize(
    ("kind", "group_size", "shuffled", "matrices", "outputs", "inputs", "rows", "each"),
    [
        (torch.bfloat16, None, False, 4, 70, 40, 9, 3),
        (torch.float16, None, False, 2, 20, 24, 150, 1),  # many rows for one matrix
        (torch.float32, None, False, 3, 4, 600, 2, 1),  # an adapter's two halves
        (torch.float32, None, False, 3, 100, 4, 5, 1),
        (torch.bfloat16, None, False, 512, 16, 16, 2, 4),
        ("int4", 32, False, 3, 33, 150, 20, 2),
        ("int4", 16, True, 3, 20, 500, 1, 3),
        ("int8", 64, True, 3, 20, 70, 6, 1),
        ("fp8", 128, False, 3, 20, 130, 3, 2),
    ],
    ids=str,
)
def test_linear_by_choice(agree, ours, kind, group_size, shuffled, matrices, outputs, inputs, rows, each):
    matrices = min(matrices, 16) if ours.interpreted else matrices
    weights = [weight_of(kind, outputs, inputs, group_size, shuffled) for _ in range(matrices)]
    if shuffled:
        weights[1] = replace(weights[1], sources=None)
    x, choices = noise(rows, inputs), torch.randint(matrices, (rows * each,), dtype=torch.int32)
    choices[0], choices[1::7], choices[2::7] = matrices - 1, -1, 1
    agree(lambda on: on.backend.grouped_linear(on.put(x), on.backend.pack_stack(weights), on.keep(choices)))


def test_linear_with_nothing_chosen(agree):
    x, weights, choices = noise(3, 20), [noise(9, 20)], torch.full((3,), -1, dtype=torch.int32)
    agree(lambda on: on.backend.grouped_linear(on.put(x), on.backend.pack_stack(weights), on.keep(choices)))


@pytest.mark.parametrize(("experts", "count", "normalize"), [(5, 2, True), (3, 3, False), (512, 10, False)])
def test_route(ours, oracle, experts, count, normalize):
    logits = (torch.stack([torch.randperm(experts) for _ in range(3)]) - experts // 2) / 32  # exact, with no equals
    got, expected = (on.backend.topk_softmax(on.put(logits), count, normalize) for on in (ours, oracle))
    for mine, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(mine.cpu(), theirs, rtol=1e-4, atol=0)


def test_logits_that_are_not_numbers_still_route_to_experts(ours):
    choices, _ = ours.backend.topk_softmax(ours.put(torch.full((2, 5), torch.nan)), 2, True)
    assert all(0 <= choice < 5 for choice in choices.tolist())


@pytest.mark.parametrize(("count", "width"), [(1, 7), (3, 1101), (17, 40)])
def test_blend(agree, count, width):
    x, weights = noise(2 * count, width), torch.rand(2 * count)
    agree(lambda on: on.backend.moe_combine(on.put(x), on.keep(weights), count))


def test_add(agree):
    x, update = noise(4, 101), noise(4, 101)

    def add(on):
        total = on.put(x)
        on.backend.add(total, on.put(update, 1))
        return total

    agree(add)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_norm(agree, adds, centred):
    residual, update = (noise(4, 601) + 2).bfloat16().float(), noise(4, 601) if adds else None
    weight, bias = noise(601), noise(601) if centred else None

    def norm(on):
        total = on.put(residual)
        out = on.backend.norm(total, on.put(update, 1), NormParams(on.keep(weight), 0.1, on.keep(bias)))
        assert out.is_contiguous()
        return out, total

    agree(norm)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(agree, activation, gated):
    x, factor = noise(3, 1101) * 4, noise(3, 1101) if gated else None
    x[0, :2] = torch.tensor([-200.0, 200.0])
    x[1] = -x[1].abs() / 2 - 2  # where the two kinds of gelu differ
    x = x.bfloat16().float()
    agree(lambda on: on.backend.activate(on.put(x), on.put(factor, 1), activation))


@pytest.mark.parametrize(
    ("heads", "rotated", "head_norms", "kv_type", "window", "softcap"),
    [
        (HeadConfig(6, 2, 24), 24, True, "auto", None, None),
        (HeadConfig(1, 1, 128), 128, False, "auto", 7, None),  # the window leaves a split out
        (HeadConfig(17, 1, 80), 20, True, "auto", None, None),
        (HeadConfig(2, 1, 256), 0, False, "int8", 66, 1.5),  # and here crosses one
        (HeadConfig(4, 2, 40), 40, True, "fp8", None, None),
    ],
    ids=str,
)
def test_attention_over_ragged_batches_and_block_edges(
    agree, ours, oracle, heads, rotated, head_norms, kv_type, window, softcap
):
    steps = [[270, 16, 15, 1], [1, 1, 1, 1], [3, 17, 1, 31], [1, 1, 1, 1], [1], [2]]
    if ours.interpreted:  # its splits are of 64 or less
        steps = [[70, 2], [1, 1], [3, 1, 2], [1]] if heads.head_dim in (24, 256) else [[17], [1, 1], [2]]
    memory, computed = torch.zeros(4, 1088, dtype=torch.int32), np.zeros(4, int)
    memory[:, 1024:1044] = torch.randperm(80).view(4, 20)
    turns = torch.rand(320, rotated // 2) * 7
    angles = torch.cat([turns.cos(), turns.sin()], dim=1) if rotated else None
    scales = [noise(heads.head_dim) if head_norms else None for _ in "qk"]
    caches = {on: on.backend.allocate_kv_cache(80, heads, kv_type) for on in (ours, oracle)}
    for each in caches[ours].tensors:
        each.fill_(99)  # what other sequences have left must not show

    def attend(on):
        batch, own = on.batch(computed, counts, memory), on.put(qkv)
        on.backend.rope_and_cache(batch, own, RopeParams(on.keep(angles), *map(on.keep, scales), 1e-6), caches[on])
        out = on.backend.paged_attention(batch, own, caches[on], AttentionParams(heads.head_dim**-0.5, window, softcap))
        return out, own[:, : heads.num_heads * heads.head_dim]

    for counts in steps:
        qkv = noise(sum(counts), (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
        agree(attend, KV_SLACK[kv_type])
        computed[: len(counts)] += counts


@pytest.mark.parametrize("kv_type", ["int8", "fp8"])
def test_narrow_caches_round_to_the_nearest_code_and_ties_to_the_even_one(ours, oracle, kv_type):
    levels = torch.arange(127).byte().view(torch.float8_e4m3fn).float() if kv_type == "fp8" else torch.arange(1.0, 128)
    values = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, torch.zeros(3)])  # their scale is exactly 1
    qkv = torch.stack([values, -values, values * 0]).repeat(1, 3)
    memory, results = torch.arange(3, dtype=torch.int32)[:, None].repeat(1, 1088), []
    for on in (ours, oracle):  # a first row sees only its own value
        batch, own, cache = (
            on.batch([0] * 3, [1] * 3, memory),
            on.put(qkv),
            on.backend.allocate_kv_cache(3, HeadConfig(1, 1, 256), kv_type),
        )
        on.backend.rope_and_cache(batch, own, RopeParams(), cache)
        results.append(on.backend.paged_attention(batch, own, cache, AttentionParams(1e-6)).float().cpu())
    torch.testing.assert_close(*results, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("taps", "channels", "biased"), [(4, 141, False), (3, 16, True), (2, 7, False)])
def test_convolution_goes_on_from_step_to_step(agree, ours, oracle, taps, channels, biased):
    weights, bias, computed = noise(taps, channels), noise(channels) if biased else None, np.zeros(4, int)
    stale = noise(5, taps - 1, channels).index_fill(0, torch.tensor([3]), torch.nan)
    states = {on: on.keep(stale) for on in (ours, oracle)}

    def convolve(on):
        out = on.backend.causal_conv1d(
            on.batch(computed, counts), on.put(x), on.keep(weights), on.keep(bias), states[on]
        )
        return out, states[on].flatten(1)

    for counts in [[35, 1], [1, 1], [2, 5]] if ours.interpreted else STEPS:
        x = noise(sum(counts), channels)
        agree(convolve)
        computed[: len(counts)] += counts


@pytest.mark.parametrize(("key_heads", "heads", "key_size", "value_size"), [(2, 4, 12, 10), (1, 1, 128, 24)])
def test_delta_rule_goes_on_from_step_to_step(agree, ours, oracle, key_heads, heads, key_size, value_size):
    rates, biases, computed = torch.rand(heads), noise(heads), np.zeros(4, int)
    stale = noise(5, heads, key_size, value_size).index_fill(0, torch.tensor([3]), torch.nan)
    states = {on: on.keep(stale) for on in (ours, oracle)}

    def recur(on):
        delta = DeltaNetParams(key_heads, on.keep(rates), on.keep(biases))
        out = on.backend.gated_delta_rule(on.batch(computed, counts), on.put(qkv), on.put(gates, 1), delta, states[on])
        assert out.is_contiguous()
        return out, states[on].flatten(1)

    for counts in [[3, 1], [1, 2]] if ours.interpreted else STEPS:
        qkv, gates = noise(sum(counts), 2 * key_heads * key_size + heads * value_size), noise(sum(counts), 2 * heads)
        gates[2:3, -1] = 100  # exp overflows, though softplus does not
        agree(recur)
        computed[: len(counts)] += counts


def test_restricting_leaves_the_allowed_tokens_of_those_rows(ours):
    allowed, logits = np.random.default_rng(0).random((2, 1024)) < 0.5, torch.randn(3, 1001)
    got, bits = ours.keep(logits), torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little"))
    ours.backend.apply_token_bitmask(got, ours.keep(torch.tensor([2, 0])), ours.keep(bits))
    for row, own in zip([2, 0], allowed, strict=True):
        logits[row, ~own[:1001]] = -torch.inf
    assert torch.equal(got.cpu(), logits)


def test_sampling(ours, oracle):
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.8, 0), (1.5, 0, 1, 0.05), (0.9, 300, 0.6, 0.01)]
    uniforms = (0, 0.77) if ours.interpreted else (0, 0.31, 0.77)
    draws = torch.tensor([(*each, uniform) for each in settings for uniform in uniforms])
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
