"""Routing tokens to experts, and summing the experts' outputs."""

from dataclasses import replace

import pytest
import torch

from tests.worker.backends.ops.harness import randn
from tokenbus_worker.backends.interface import RoutingParams

GROUPED = {"scoring": "sigmoid", "num_groups": 6, "top_k_groups": 2}


@pytest.mark.parametrize(
    ("num_experts", "options"),
    [
        (5, {"top_k": 2, "renormalize": True}),
        (3, {"top_k": 3, "renormalize": False}),
        (512, {"top_k": 10, "renormalize": False}),
        (1, {"top_k": 1, "renormalize": False, "scoring": "sigmoid"}),
        (30, {"top_k": 7, "renormalize": True, **GROUPED}),
    ],
)
def test_select_experts(tested, reference, num_experts, options):
    ranks = torch.stack([torch.randperm(num_experts) for _ in range(3)])
    logits = (ranks - num_experts // 2) / 32  # exact in every dtype, and without ties
    tensors = {}
    if "num_groups" in options:
        tensors = {"selection_bias": torch.rand(num_experts) / 4 - 1, "expert_scales": torch.rand(num_experts)}

    def select_experts(on):
        params = RoutingParams(**options, **{name: on.to_device(tensor) for name, tensor in tensors.items()})
        return on.backend.select_experts(on.activations(logits), params)

    ids, weights = select_experts(tested)
    expected_ids, expected_weights = select_experts(reference)
    torch.testing.assert_close(ids.cpu(), expected_ids, rtol=0, atol=0)
    torch.testing.assert_close(weights.cpu(), expected_weights, rtol=1e-4, atol=0)


@pytest.mark.parametrize("options", [{}, GROUPED])
def test_nan_logits_still_route_to_experts_that_exist(tested, options):
    num_experts = 18
    logits = torch.full((2, num_experts), torch.nan)
    ids, _ = tested.backend.select_experts(tested.activations(logits), RoutingParams(2, True, **options))
    assert all(0 <= expert < num_experts for expert in ids.tolist())


def test_every_head_of_every_adapter_has_a_matrix_id(tested):
    adapter_indices = tested.to_device(torch.tensor([1, -1, 0], dtype=torch.int32))
    batch = replace(tested.batch([0], [3]), adapter_indices=adapter_indices)
    assert tested.backend.head_matrix_ids(batch, 2, by_adapter=False).tolist() == [0, 1, 0, 1, 0, 1]
    assert tested.backend.head_matrix_ids(batch, 2, by_adapter=True).tolist() == [2, 3, -1, -1, 0, 1]


def test_every_expert_of_every_adapter_has_a_matrix_id(tested):
    adapter_indices = tested.to_device(torch.tensor([1, -1, 0], dtype=torch.int32))
    batch = replace(tested.batch([0], [3]), adapter_indices=adapter_indices)
    expert_ids = tested.to_device(torch.tensor([4, 0, 4, 1, 2, 3], dtype=torch.int32))
    assert tested.backend.expert_lora_ids(batch, expert_ids, num_experts=5).tolist() == [9, 5, -1, -1, 2, 3]


@pytest.mark.parametrize(("top_k", "width"), [(1, 7), (3, 1101), (17, 40)])
def test_moe_combine(assert_matches_reference, top_k, width):
    x = randn(2 * top_k, width)
    weights = torch.rand(2 * top_k)
    assert_matches_reference(lambda on: on.backend.moe_combine(on.activations(x), on.to_device(weights), top_k))
