"""Converting a checkpoint's groups to the group sizes of the kernels."""

import pytest

from tests.worker.weights.helpers import load_quantized, seeded_randn


@pytest.mark.parametrize(
    ("variant", "in_features", "group_size", "num_columns", "has_input_perm"),
    [
        ("awq", 96, 32, 96, False),
        ("gptq-8", 256, 128, 256, False),
        ("gptq-8", 192, 64, 192, False),
        ("fp8", 120, 128, 128, False),
        ("gptq-v2", 48, 32, 64, True),
        ("gptq-act-order", 96, 32, 96, True),
    ],
)
def test_the_layout_with_the_least_memory_is_chosen(
    tmp_path, variant, in_features, group_size, num_columns, has_input_perm
):
    weight = load_quantized(tmp_path, variant, seeded_randn(8, in_features))
    assert weight.group_size == group_size
    assert weight.qweight.shape[1] == num_columns
    assert (weight.input_perm is not None) == has_input_perm
