"""Reading tensors and linear layers from stored and from random checkpoints."""

import pytest
import torch

from tests.published import CONFIGS, in_features_for
from tests.worker.weights.helpers import LM_HEAD, save_checkpoint, save_quantized_checkpoint, seeded_randn
from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.checkpoint import RandomCheckpoint


def test_only_linear_layers_are_converted_to_the_requested_dtype(tmp_path):
    checkpoint = save_checkpoint(tmp_path, {"a.weight": seeded_randn(2, 3)}, dtype=torch.float16)
    assert checkpoint.tensor("a.weight", (2, 3)).dtype == torch.float32
    assert checkpoint.linear("a", 2, 3).dtype == torch.float16


def test_a_tensor_with_another_shape_than_the_config_says_is_refused(tmp_path):
    checkpoint = save_checkpoint(tmp_path, {"a.weight": seeded_randn(2, 3)})
    with pytest.raises(FatalError, match=r"config.json says \(3, 2\)"):
        checkpoint.tensor("a.weight", (3, 2))


def test_weights_are_untied_only_if_both_are_stored_and_differ(tmp_path):
    weight = seeded_randn(2, 3)
    checkpoint = save_checkpoint(tmp_path, {"a.weight": weight, "copy.weight": weight.clone(), "other.weight": -weight})
    assert not checkpoint.are_untied("a.weight", "copy.weight")
    assert checkpoint.are_untied("a.weight", "other.weight")
    assert not checkpoint.are_untied("a.weight", "missing.weight")


@pytest.mark.parametrize("variant", CONFIGS)
def test_a_checkpoint_holds_quantized_and_unquantized_layers_together(tmp_path, variant):
    in_features = in_features_for(variant)
    checkpoint = save_quantized_checkpoint(tmp_path, variant, seeded_randn(40, in_features))
    assert checkpoint.dtype == torch.bfloat16
    assert checkpoint.num_weights() == 40 * in_features + LM_HEAD.numel()
    assert checkpoint.has("up_proj.weight")
    assert not checkpoint.has("up_proj.bias")
    assert checkpoint.are_untied("up_proj.weight", "lm_head.weight")
    assert torch.equal(checkpoint.linear("lm_head", *LM_HEAD.shape), LM_HEAD)
    assert checkpoint.linear("up_proj", 40, in_features).quant_type == checkpoint.quant_type


def test_quantized_tensors_are_never_read_as_plain_weights(tmp_path):
    qweight = torch.zeros(2, 2, dtype=torch.int32)
    with pytest.raises(FatalError, match="quantization_config"):
        save_checkpoint(tmp_path, {"up_proj.qweight": qweight, "lm_head.weight": seeded_randn(2, 2)})
    with pytest.raises(FatalError, match="I8"):
        save_checkpoint(tmp_path, {"up_proj.weight": torch.zeros(2, 2, dtype=torch.int8)})
    checkpoint = save_quantized_checkpoint(tmp_path, "fp8", seeded_randn(8, 64))
    with pytest.raises(FatalError, match="is quantized"):
        checkpoint.tensor("up_proj.weight", (8, 64))


def test_random_weights_depend_only_on_their_names():
    checkpoint = RandomCheckpoint(torch.float32, torch.device("cpu"))
    other_checkpoint = RandomCheckpoint(torch.float32, torch.device("cpu"))
    assert torch.equal(checkpoint.linear("up_proj", 4, 8), other_checkpoint.tensor("up_proj.weight", (4, 8)))


def test_only_random_norm_weights_are_centered_on_one():
    checkpoint = RandomCheckpoint(torch.float32, torch.device("cpu"))
    assert checkpoint.tensor("norm.weight", (64,)).mean().round() == 1
    assert checkpoint.tensor("up_proj.bias", (64,)).mean().round() == 0
    assert checkpoint.tensor("conv.weight", (64, 1, 3)).mean().round() == 0
