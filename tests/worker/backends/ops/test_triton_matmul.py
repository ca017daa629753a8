"""The ways in which the triton backend multiplies: FP8 inputs, widening, large tiles, and deterministic sums."""

from dataclasses import replace

import pytest
import torch

from tests.worker.backends.ops.conftest import TOLERANCE, triton_harness
from tests.worker.backends.ops.harness import HAS_GPU, randn, random_weight

linear = pytest.importorskip("tokenbus_worker.backends.triton.linear")
pytestmark = pytest.mark.gpu

DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
FP8_MAX = 448
WEIGHT_KINDS = ["dense", "int4", "mxfp4", "fp8 by block", "fp8 by channel"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def harness(capability=90, is_deterministic=False, dtype=DTYPE):
    """A GPU keeps its own properties. The interpreter's few multiprocessors split K for few rows alone."""
    on = triton_harness(DTYPE)
    on.backend.dtype = dtype
    on.backend.target = replace(on.backend.target, is_deterministic=is_deterministic)
    if not HAS_GPU:
        on.backend.target = replace(on.backend.target, capability=capability, num_sms=3)
    return on


def weight_of(kind, out_features, in_features):
    if kind == "dense":
        return random_weight(torch.bfloat16, out_features, in_features)
    if kind == "mxfp4":
        return random_weight("fp4", out_features, in_features, 32, params="e8m0 scales")
    if kind.endswith("int4"):
        return random_weight("int4", out_features, in_features, 64, permuted=kind == "permuted int4")
    weight = random_weight("fp8", out_features, in_features, 128)
    if kind == "fp8 by block":
        return weight
    return replace(weight, scales=weight.scales[:, :1].expand_as(weight.scales), has_channel_scales=True)


def values_of(weight):
    return weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()


def rounded_to_fp8(x, kind):
    """By torch's own conversion."""
    groups = x.split(128 if kind == "fp8 by block" else x.shape[1], dim=1)
    scales = [(group.abs().amax(1, keepdim=True) / FP8_MAX).clamp(min=1e-20) for group in groups]
    pairs = zip(groups, scales, strict=True)
    return torch.cat([(group * (1 / scale)).to(torch.float8_e4m3fn).float() * scale for group, scale in pairs], dim=1)


def inputs_as_multiplied(on, x, kind):
    return rounded_to_fp8(x, kind) if kind.startswith("fp8") and on.backend.target.capability >= 89 else x


def assert_close(actual, expected):
    errors = (actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
    assert errors.max() < TOLERANCE[actual.dtype]


@pytest.mark.parametrize(
    ("kind", "capability", "dtype"),
    [
        ("fp8 by block", 90, DTYPE),
        ("fp8 by channel", 90, torch.float16),
        ("fp8 by channel", 89, torch.bfloat16),  # through torch._scaled_mm
        ("fp8 by channel", 80, DTYPE),
    ],
    ids=str,
)
def test_many_rows_are_rounded_to_fp8_from_sm_89_on(kind, capability, dtype):
    on = harness(capability, dtype=dtype)
    weight = weight_of(kind, 48, 520)
    x = randn(17, 520)
    x[1, :128] = 0
    bias = randn(48)
    matrix = on.backend.pack_matrix(weight, bias)
    expected = inputs_as_multiplied(on, x, kind) @ values_of(weight).T + bias
    assert_close(on.backend.linear(on.activations(x), matrix), expected)


def test_few_rows_keep_their_precision_with_fp8_weights():
    on = harness()
    weight = weight_of("fp8 by channel", 48, 520)
    x = randn(16, 520)
    assert_close(on.backend.linear(on.activations(x), on.backend.pack_matrix(weight, None)), x @ values_of(weight).T)


@pytest.mark.parametrize(("kind", "has_bias"), [("permuted int4", True), ("mxfp4", False)])
def test_many_rows_multiply_weights_that_are_widened_in_chunks(monkeypatch, kind, has_bias):
    monkeypatch.setattr(linear, "MAX_WIDENED_BYTES", 64 << 10)
    monkeypatch.delattr(linear, "launch_matmul")
    on = harness()
    weight = weight_of(kind, 270, 100)
    x = randn(257, 100)
    bias = randn(270) if has_bias else None
    expected = torch.nn.functional.linear(x, values_of(weight), bias)
    assert_close(on.backend.linear(on.activations(x), on.backend.pack_matrix(weight, bias)), expected)


@pytest.mark.parametrize("kind", ["dense", *(pytest.param(kind, marks=pytest.mark.slow) for kind in WEIGHT_KINDS[1:])])
def test_experts_with_many_rows(kind):
    on = harness()
    weights = [weight_of(kind, 270, 140) for _ in range(2)]
    x = randn(70, 140)
    matrix_ids = torch.ones(210, dtype=torch.int32)  # more than a tile of rows for the second matrix
    matrix_ids[::5] = 0
    matrix_ids[::11] = -1
    actual = on.backend.grouped_linear(on.activations(x), on.backend.pack_stack(weights), on.to_device(matrix_ids))
    matrices = torch.stack([*map(values_of, weights), torch.zeros(270, 140)])
    inputs = inputs_as_multiplied(on, x, kind).repeat_interleave(3, dim=0)
    assert_close(actual, torch.einsum("rk,mnk->mrn", inputs, matrices)[matrix_ids, torch.arange(210)])


def deterministic_cases():
    for kind in WEIGHT_KINDS:
        for operation in ("linear", "logits", "grouped_linear"):
            is_quick = (kind, operation) == ("dense", "logits")
            yield pytest.param(kind, operation, marks=() if is_quick else pytest.mark.slow)


# On a GPU, the larger shape has the segments and tiles of a real layer.
SHAPES = [(80, 912), *([(4096, 4096)] if HAS_GPU else [])]
CHUNKS = [slice(0, 1), slice(5, 21), slice(3, 40), slice(100, 230)]  # for every tile, and every way to find rows


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("kind", "operation"), list(deterministic_cases()))
def test_a_deterministic_row_has_the_same_bits_in_any_batch(kind, operation, shape):
    on = harness(is_deterministic=True)
    backend = on.backend
    weight = weight_of(kind, *shape)
    x = randn(1100 if HAS_GPU else 260, shape[1])
    bias = randn(shape[0])
    expected = (x if operation == "logits" else inputs_as_multiplied(on, x, kind)) @ values_of(weight).T

    if operation == "grouped_linear":
        stack = backend.pack_stack([weight_of(kind, *shape), weight])
        matrix_ids = torch.ones(len(x), dtype=torch.int32)
        matrix_ids[7::9] = -1
        expected[7::9] = 0

        def multiply(rows):
            return backend.grouped_linear(on.activations(x[rows], margin=0), stack, on.to_device(matrix_ids[rows]))
    else:
        matrix = backend.pack_matrix(weight, bias)
        expected += bias

        def multiply(rows):
            return getattr(backend, operation)(on.activations(x[rows], margin=0), matrix)

    whole = multiply(slice(None))
    assert_close(whole.to(DTYPE), expected)
    for rows in CHUNKS:
        assert torch.equal(multiply(rows), whole[rows]), rows
