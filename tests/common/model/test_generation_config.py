"""The sampling defaults that a model's generation_config.json gives."""

import json

import pytest

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.settings import ModelSettings


@pytest.fixture
def read_info(tmp_path):
    def read(contents, **settings):
        (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 9, "max_position_embeddings": 100}))
        (tmp_path / "generation_config.json").write_text(json.dumps(contents), encoding="utf-8-sig")
        return read_model_info(
            ModelFiles(str(tmp_path), None), "model", ModelSettings(load_format="random", **settings)
        )

    return read


@pytest.mark.parametrize(
    ("generation_config", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": None}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6, "max_new_tokens": 5}, {"temperature": 0}),
        ({"top_p": 7, "top_k": [1], "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
    ],
)
def test_the_valid_sampling_fields_become_defaults(read_info, generation_config, expected):
    assert read_info(generation_config).sampling_defaults == expected


def test_none_drops_the_defaults_but_not_the_eos_tokens_and_changes_the_digest(read_info):
    generation_config = {"temperature": 0.6, "eos_token_id": 3}
    info = read_info(generation_config, generation_config="none")
    assert (info.sampling_defaults, info.eos_token_ids) == ({}, [3])
    assert info.digest != read_info(generation_config).digest
