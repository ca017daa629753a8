"""Settings that a model rules out."""

import json
import shutil

import pytest

from tests.models import FAMILY_SETTINGS
from tests.published import CONFIGS
from tests.worker.workers import start_new_worker
from tokenbus_common.errors import FatalError


def test_conflicts_are_refused_before_any_weights_are_read(tiny_model, tmp_path, monkeypatch):
    def copy_with_config(name, **changes):
        folder = shutil.copytree(tiny_model, tmp_path / name)
        config_file = folder / "config.json"
        config_file.write_text(json.dumps(json.loads(config_file.read_text()) | changes))
        return str(folder)

    recurrent = copy_with_config("recurrent", model_type="lfm2", **FAMILY_SETTINGS["lfm2"])
    no_attention = copy_with_config("no-attention", model_type="lfm2", layer_types=["conv", "conv"])
    quantized = copy_with_config("quantized", quantization_config=CONFIGS["awq"])
    unserved_format = copy_with_config("unserved", quantization_config={"quant_method": "bitsandbytes"})
    fallback = copy_with_config("fallback", model_type="olmo2")
    other_vocab = copy_with_config("other", vocab_size=400)
    (tmp_path / "other/tokenizer.json").unlink()
    monkeypatch.setattr("tokenbus_worker.startup.builder.SafetensorsCheckpoint", None)

    cases = [
        (recurrent, {"speculate": 2}, "recurrent model"),
        (no_attention, {}, "has no attention layer"),
        (quantized, {"quantize": "int8"}, "ordinary weights"),
        (unserved_format, {}, "bitsandbytes"),
        (fallback, {"cuda_graphs": "1"}, "--cuda-graphs"),
        (fallback, {"deterministic": True}, "--deterministic .* transformers"),
        (tiny_model, {"speculate": 2, "draft_model": recurrent}, "recurrent model"),
        (tiny_model, {"speculate": 2, "draft_model": other_vocab}, "vocabulary"),
        (tiny_model, {"speculate": 2, "draft_model": quantized, "quantize": "int8"}, "--draft-model .* are int4"),
        (tiny_model, {"speculate": 2, "draft_model": fallback, "cuda_graphs": "1"}, "--cuda-graphs .* --draft-model"),
    ]
    for model, settings, message in cases:
        with pytest.raises(FatalError, match=message):
            start_new_worker(model, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deterministic": True, "backend": "reference"}, "--deterministic cannot be used with the reference backend"),
        ({"cuda_graph_tokens": 64}, "--cuda-graph-tokens needs the triton backend"),
    ],
)
def test_a_flag_that_the_backend_cannot_obey_is_refused(tiny_model, settings, message):
    with pytest.raises(FatalError, match=message):
        start_new_worker(tiny_model, **settings)
