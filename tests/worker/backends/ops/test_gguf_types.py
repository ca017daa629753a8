"""GGUF's types through each backend, alone and fused with one another."""

import pytest
import torch

from tests.gguf_blocks import random_gguf_weight
from tests.worker.backends.ops.harness import randn
from tokenbus_common.model.gguf.reader import QUANTIZED_TYPES
from tokenbus_worker.weights.sharding import select_columns


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_a_shard_is_multiplied_and_embedded(assert_matches_reference, type_name):
    weight = select_columns(random_gguf_weight(type_name, 20, 768), range(40, 610))
    x = randn(2, 570)
    token_ids = torch.tensor([19], dtype=torch.int32)

    def matrix(on):
        return on.backend.pack_matrix(weight, None)

    assert_matches_reference(lambda on: on.backend.linear(on.activations(x), matrix(on)))
    assert_matches_reference(lambda on: on.backend.embed(on.to_device(token_ids), matrix(on)))


def test_parts_of_unlike_types_give_their_outputs_side_by_side(assert_matches_reference):
    sizes = {"Q4_K": 70, "Q6_K": 3, "IQ4_XS": 64}
    stacks = [[random_gguf_weight(name, size, 256, seed) for seed in range(2)] for name, size in sizes.items()]
    biases = [randn(size) for size in sizes.values()]
    x = randn(3, 256)
    matrix_ids = torch.tensor([1, 0, -1, 1, 1, 0], dtype=torch.int32)

    def fused(on):
        matrices = [on.backend.pack_matrix(stack[0], bias) for stack, bias in zip(stacks, biases, strict=True)]
        packed_stacks = [on.backend.pack_stack(stack) for stack in stacks]
        return (
            on.backend.fused_linear(on.activations(x), matrices),
            on.backend.fused_grouped_linear(on.activations(x), packed_stacks, on.to_device(matrix_ids)),
        )

    assert_matches_reference(fused)
