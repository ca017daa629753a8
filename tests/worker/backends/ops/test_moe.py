"""Routing tokens to experts, and summing the experts' outputs."""

import pytest
import torch

from tests.worker.backends.ops.harness import randn


@pytest.mark.parametrize(("num_experts", "top_k", "renormalize"), [(5, 2, True), (3, 3, False), (512, 10, False)])
def test_topk_softmax(tested, reference, num_experts, top_k, renormalize):
    ranks = torch.stack([torch.randperm(num_experts) for _ in range(3)])
    logits = (ranks - num_experts // 2) / 32  # exact in every dtype, and without ties
    ids, weights = tested.backend.topk_softmax(tested.activations(logits), top_k, renormalize)
    expected_ids, expected_weights = reference.backend.topk_softmax(reference.activations(logits), top_k, renormalize)
    torch.testing.assert_close(ids.cpu(), expected_ids, rtol=0, atol=0)
    torch.testing.assert_close(weights.cpu(), expected_weights, rtol=1e-4, atol=0)


def test_nan_logits_still_route_to_experts_that_exist(tested):
    num_experts = 5
    logits = torch.full((2, num_experts), torch.nan)
    ids, _ = tested.backend.topk_softmax(tested.activations(logits), 2, True)
    assert all(0 <= expert < num_experts for expert in ids.tolist())


@pytest.mark.parametrize(("top_k", "width"), [(1, 7), (3, 1101), (17, 40)])
def test_moe_combine(assert_matches_reference, top_k, width):
    x = randn(2 * top_k, width)
    weights = torch.rand(2 * top_k)
    assert_matches_reference(lambda on: on.backend.moe_combine(on.activations(x), on.to_device(weights), top_k))
