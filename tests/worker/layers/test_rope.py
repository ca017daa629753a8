"""The rope types, compared with transformers through a model's logits."""

import pytest

from tests.worker.models.helpers import LLAMA3_ROPE, assert_logits_match_transformers, copy_with_config

NUM_FREQS = 12  # Half of the tiny model's head_dim.
LONGROPE = {
    "rope_type": "longrope",
    "long_factor": [2.0 + index for index in range(NUM_FREQS)],
    "short_factor": [1.5] * NUM_FREQS,
}


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3_ROPE,
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8, "truncate": False},
        {**LONGROPE, "original_max_position_embeddings": 64},
        {**LONGROPE, "original_max_position_embeddings": 300, "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_matches_transformers_for_a_sequence_of_max_seq_len(tiny_model, tmp_path, rope):
    rope = {"rope_theta": 500.0, **rope}
    folder = copy_with_config(tiny_model, tmp_path / "model", rope_parameters=rope, max_position_embeddings=128)
    assert_logits_match_transformers(folder)


def test_rope_flags_override_the_config(tiny_model, tmp_path):
    overrides = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
    scaled = copy_with_config(tiny_model, tmp_path / "model", rope_parameters={"rope_theta": 1e4, **overrides})
    assert_logits_match_transformers(tiny_model, transformers_folder=scaled, rope_overrides=overrides)
