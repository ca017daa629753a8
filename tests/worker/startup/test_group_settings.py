"""Which settings a rank reports as those that its whole group must share."""

import shutil

import pytest

from tests.models import save_tiny_model
from tests.worker.workers import start_new_worker


def differing_flags(first, second):
    first_settings = first.registration.group_settings
    second_settings = second.registration.group_settings
    return {flag for flag, _ in first_settings.items() ^ second_settings.items()}


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"dtype": "float16"}, "--dtype"),
        ({"quantize": "int8"}, "--quantize"),
        ({"kv_cache_dtype": "int8"}, "--kv-cache-dtype"),
        ({"speculate": 2}, "--speculate"),
        ({"deterministic": True}, "--deterministic"),
        ({"cuda_graphs": "3"}, "--cuda-graphs"),
        ({"disable_custom_kernels": True}, "--backend"),
    ],
)
def test_a_setting_that_changes_what_a_rank_computes_shows_under_its_flag(tiny_model, settings, flag):
    usual = start_new_worker(tiny_model, cuda_graphs="0", speculate=0)
    other = start_new_worker(tiny_model, **{"cuda_graphs": "0", "speculate": 0, **settings})
    assert differing_flags(usual, other) == {flag}


def test_ranks_may_differ_in_their_resources_and_in_how_they_spell_a_default(tiny_model):
    usual = start_new_worker(tiny_model)
    other = start_new_worker(
        tiny_model, dtype="bfloat16", backend="cpu", threads=1, kv_cache_tokens=500, swap_space=0.01
    )
    assert usual.registration.group_settings["--dtype"] == "bfloat16"
    assert differing_flags(usual, other) == set()


def test_a_draft_model_is_known_by_its_contents_and_not_by_its_path(tiny_model, tmp_path):
    def start_with_draft(folder):
        return start_new_worker(tiny_model, speculate=2, draft_model=folder and str(folder))

    original = start_with_draft(tiny_model)
    copy = start_with_draft(shutil.copytree(tiny_model, tmp_path / "copy"))
    retrained = start_with_draft(save_tiny_model(tmp_path / "retrained", seed=1))
    assert differing_flags(original, copy) == set()
    assert differing_flags(original, retrained) == {"--draft-model"}
    assert differing_flags(original, start_with_draft(None)) == {"--draft-model"}
