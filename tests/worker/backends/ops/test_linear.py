"""Linear layers, grouped linear layers and embeddings, in each weight format."""

from dataclasses import replace

import pytest
import torch

from tests.worker.backends.ops.harness import SLOT_WIDTH, randn, random_weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("num_rows", "in_features", "out_features", "has_bias"),
    [(1, 7, 3, True), (2, 64, 64, False), (5, 70, 130, True), (13, 1500, 65, True), (200, 33, 77, False)],
)
def test_dense_linear(assert_matches_reference, dtype, num_rows, in_features, out_features, has_bias):
    x = randn(num_rows, in_features)
    weight = random_weight(dtype, out_features, in_features)
    bias = randn(out_features) if has_bias else None
    assert_matches_reference(lambda on: on.backend.linear(on.activations(x), on.backend.pack_matrix(weight, bias)))


@pytest.mark.parametrize("quant_type", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(
    ("num_rows", "in_features", "out_features", "group_size", "permuted", "has_bias"),
    [
        (1, 7, 9, 16, False, True),
        (2, 256, 64, 128, False, False),
        (5, 70, 130, 32, True, True),
        (13, 1100, 33, 64, False, True),
        (70, 40, 77, 16, False, False),
        (3, 600, 17, 128, True, False),
    ],
)
def test_quantized_linear(
    assert_matches_reference, quant_type, num_rows, in_features, out_features, group_size, permuted, has_bias
):
    x = randn(num_rows, in_features)
    x[1:2, :group_size] = 0  # a group of activations with no maximum to scale by
    bias = randn(out_features) if has_bias else None
    weight = random_weight(quant_type, out_features, in_features, group_size, permuted)
    assert_matches_reference(lambda on: on.backend.linear(on.activations(x), on.backend.pack_matrix(weight, bias)))


@pytest.mark.parametrize("weight_type", [torch.bfloat16, "int4"], ids=str)
def test_logits_are_in_fp32(assert_matches_reference, tested, weight_type):
    x = randn(3, 600)
    weight = random_weight(weight_type, out_features=50, in_features=600, group_size=32)
    bias = randn(50)
    assert_matches_reference(lambda on: on.backend.logits(on.activations(x), on.backend.pack_matrix(weight, bias)))
    logits = tested.backend.logits(tested.activations(x[:1]), tested.backend.pack_matrix(weight, None))
    assert logits.dtype == torch.float32


def test_token_ids_are_gathered_by_slot_and_position(tested):
    slot_table = torch.arange(2 * SLOT_WIDTH, dtype=torch.int32).view(2, -1)
    batch = tested.batch(num_computed_tokens=[5, 0], num_scheduled_tokens=[1, 2], slot_table=slot_table)
    assert tested.backend.gather_token_ids(batch).tolist() == [5, SLOT_WIDTH, SLOT_WIDTH + 1]


@pytest.mark.parametrize(
    ("weight_type", "group_size", "permuted"),
    [(torch.bfloat16, None, False), ("int4", 16, False), ("int4", 32, True), ("int8", 128, False), ("fp8", 64, True)],
    ids=str,
)
def test_embedding_gives_zeros_for_the_tokens_of_other_ranks(
    assert_matches_reference, weight_type, group_size, permuted
):
    weight = random_weight(weight_type, out_features=50, in_features=141, group_size=group_size, permuted=permuted)
    token_ids = torch.tensor([0, 9, 10, 43, 59, 60], dtype=torch.int32)
    first_token_id = 10
    scale = 2.5

    def embed(on):
        return on.backend.embed(on.to_device(token_ids), on.backend.pack_matrix(weight, None), first_token_id, scale)

    assert_matches_reference(embed)


def grouped_linear(on, x, weights, matrix_indices):
    return on.backend.grouped_linear(on.activations(x), on.backend.pack_stack(weights), on.to_device(matrix_indices))


@pytest.mark.parametrize(
    ("weight_type", "group_size", "permuted", "num_matrices", "shape", "num_rows", "top_k"),
    [
        (torch.bfloat16, None, False, 4, (70, 40), 9, 3),
        (torch.float16, None, False, 2, (20, 24), 150, 1),  # many rows for one matrix
        (torch.float32, None, False, 3, (4, 600), 2, 1),  # LoRA's A
        (torch.float32, None, False, 3, (100, 4), 5, 1),  # LoRA's B
        (torch.bfloat16, None, False, 512, (16, 16), 2, 4),
        ("int4", 32, False, 3, (33, 150), 20, 2),
        ("int4", 16, True, 3, (20, 500), 1, 3),
        ("int8", 64, True, 3, (20, 70), 6, 1),
        ("fp8", 128, False, 3, (20, 130), 3, 2),
    ],
    ids=str,
)
def test_grouped_linear(
    assert_matches_reference, tested, weight_type, group_size, permuted, num_matrices, shape, num_rows, top_k
):
    out_features, in_features = shape
    if tested.is_interpreted:
        num_matrices = min(num_matrices, 16)
    weights = [random_weight(weight_type, out_features, in_features, group_size, permuted) for _ in range(num_matrices)]
    if permuted:
        weights[1] = replace(weights[1], input_perm=None)  # a stack may mix matrices with and without one
    x = randn(num_rows, in_features)
    matrix_indices = torch.randint(num_matrices, (num_rows * top_k,), dtype=torch.int32)
    matrix_indices[0] = num_matrices - 1
    matrix_indices[1::7] = -1
    matrix_indices[2::7] = 1
    assert_matches_reference(lambda on: grouped_linear(on, x, weights, matrix_indices))


def test_grouped_linear_gives_zeros_where_no_row_has_a_matrix(assert_matches_reference):
    x = randn(3, 20)
    weights = [randn(9, 20)]
    matrix_indices = torch.full((3,), -1, dtype=torch.int32)
    assert_matches_reference(lambda on: grouped_linear(on, x, weights, matrix_indices))
