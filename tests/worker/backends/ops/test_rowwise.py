"""The operations that treat each row by itself: sums, norms and activations."""

import pytest
import torch

from tests.worker.backends.ops.harness import randn
from tokenbus_worker.backends.interface import NormParams
from tokenbus_worker.backends.reference import ACTIVATIONS


@pytest.mark.parametrize("scales", [(), (0.25, 2.0)])
def test_add_works_in_place(assert_matches_reference, scales):
    x = randn(4, 101)
    update = randn(4, 101)

    def add(on):
        total = on.activations(x)
        on.backend.add(total, on.activations(update, margin=1), *scales)
        return total

    assert_matches_reference(add)


def test_concat(assert_matches_reference):
    parts = [randn(3, 17), randn(3, 5)]
    assert_matches_reference(lambda on: on.backend.concat([on.activations(part) for part in parts]))


@pytest.mark.parametrize("is_layer_norm", [False, True])
@pytest.mark.parametrize("has_update", [False, True])
def test_norm_updates_the_residual_and_normalizes_it(assert_matches_reference, has_update, is_layer_norm):
    residual = (randn(4, 601) + 2).bfloat16().float()
    update = randn(4, 601) if has_update else None
    weight = randn(601)
    bias = randn(601) if is_layer_norm else None

    def norm(on):
        updated_residual = on.activations(residual)
        params = NormParams(weight=on.to_device(weight), epsilon=0.1, bias=on.to_device(bias))
        out = on.backend.norm(updated_residual, on.activations(update, margin=1), params)
        assert out.is_contiguous()
        return out, updated_residual

    assert_matches_reference(norm)


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(assert_matches_reference, activation, is_gated):
    x = randn(3, 1101) * 4
    factor = randn(3, 1101) * 4 if is_gated else None
    x[0, :2] = torch.tensor([-200.0, 200.0])
    x[1] = -x[1].abs() / 2 - 2  # the range in which the two kinds of GELU differ
    x = x.bfloat16().float()

    def activate(on):
        return on.backend.activate(on.activations(x), on.activations(factor, margin=1), activation)

    assert_matches_reference(activate)
