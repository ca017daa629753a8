"""What a model's small files say of how it sees."""

import pytest
import transformers

from tokenbus_common.images.config import MODEL_TYPES, VisionConfig

TOKEN_NAMES = ("image", "vision_start", "vision_end", "boi", "eoi")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_token_that_the_config_leaves_out_has_transformers_default(model_type):
    vision = VisionConfig.read({"model_type": model_type, "vision_config": {"patch_size": 4}}, {"do_resize": True}, {})
    defaults = transformers.AutoConfig.for_model(model_type)
    expected = {name: getattr(defaults, f"{name}_token_id", None) for name in TOKEN_NAMES}
    assert {name: vision.token_id(name) if expected[name] else None for name in TOKEN_NAMES} == expected
