"""Finding the text model's tensors under the prefixes that checkpoints use."""

import pytest
import torch

from tests.worker.weights.helpers import save_checkpoint, seeded_randn


@pytest.mark.parametrize(
    ("stored_name", "requested_name"),
    [
        ("model.language_model.up_proj", "model.up_proj"),
        ("model.text_model.up_proj", "model.up_proj"),
        ("language_model.model.up_proj", "model.up_proj"),
        ("language_model.lm_head", "lm_head"),
        ("transformer.wte", "wte"),
        ("wte", "transformer.wte"),
    ],
)
def test_text_weights_are_found_under_any_prefix_and_others_are_skipped(tmp_path, stored_name, requested_name):
    weight = seeded_randn(2, 3)
    tensors = {f"{stored_name}.weight": weight}
    for skipped_name in ("model.visual.up_proj", "vision_tower.up_proj", "mtp.fc"):
        tensors[f"{skipped_name}.weight"] = seeded_randn(4, 4).half()

    checkpoint = save_checkpoint(tmp_path, tensors)
    assert checkpoint.dtype == torch.float32
    assert checkpoint.num_weights() == weight.numel()
    assert checkpoint.quant_type is None
    assert torch.equal(checkpoint.linear(requested_name, 2, 3), weight)
