"""The weight format that only the cpu backend has: bf16 and fp16 weights as 12-bit integers."""

import pytest
import torch

from tests.worker.backends.ops.harness import randn

GROUP_SIZE = 128


def unpacked(backend, weight):
    every_row = torch.arange(len(weight), dtype=torch.int32)
    return backend.embed(every_row, backend.pack_matrix(weight, None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_moves_by_at_most_half_a_step_of_its_own_group(tested, dtype):
    torch.manual_seed(0)
    weight = torch.randn(70, 3 * GROUP_SIZE + 5)
    weight[:, GROUP_SIZE : 2 * GROUP_SIZE] *= 1000
    weight[3, :GROUP_SIZE] = 0
    weight = weight.to(dtype)
    errors = (unpacked(tested.backend, weight) - weight).abs()
    for group, group_errors in zip(weight.float().split(GROUP_SIZE, 1), errors.split(GROUP_SIZE, 1), strict=True):
        assert (group_errors.amax(1) <= 1.001 * group.abs().amax(1) / 4094).all()


def test_fp32_weights_keep_their_values(tested):
    weight = torch.randn(70, 150)
    assert torch.equal(unpacked(tested.backend, weight), weight)


def test_the_largest_codes_do_not_overflow_a_sum(tested):
    matrix = tested.backend.pack_matrix(torch.ones(1, 2 * GROUP_SIZE, dtype=torch.bfloat16), None)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 2 * GROUP_SIZE)
    assert tested.backend.linear(x, matrix).flatten().tolist() == pytest.approx([256, -256])


def test_a_row_has_the_same_bits_in_a_tile_of_any_shape(tested):
    x = randn(23, 300)
    matrix = tested.backend.pack_matrix(randn(130, 300).bfloat16(), randn(130))
    whole = tested.backend.linear(x, matrix)
    for num_rows in range(1, len(x)):
        assert torch.equal(tested.backend.linear(x[-num_rows:], matrix), whole[-num_rows:])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_rounded_away(tested, value):
    sound = randn(2, 200)
    damaged = sound.clone()
    damaged[0, 150] = value
    is_finite = tested.backend.linear(damaged, tested.backend.pack_matrix(sound.bfloat16(), None)).isfinite()
    assert is_finite.tolist() == [[False, False], [True, True]]
    is_finite = tested.backend.linear(sound, tested.backend.pack_matrix(damaged.bfloat16(), None)).isfinite()
    assert is_finite.tolist() == [[False, True], [False, True]]
