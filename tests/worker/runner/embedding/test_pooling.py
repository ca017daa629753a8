"""The layouts in which sentence-transformers saves the modules after an encoder."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.runner.embedding.pooling import PoolingHead

HIDDEN_STATES = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
FIRST = HIDDEN_STATES[0]
MEAN = HIDDEN_STATES.mean(0)
POOLING = "1_Pooling/config.json"
DENSE = "2_Dense/config.json"
MODEL_CONFIG = "config_sentence_transformers.json"


def save_modules(folder, class_names, configs):
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{index}_{name}" if index else ""}
        for index, name in enumerate(["Transformer", "Pooling", *class_names])
    ]
    files = {"config.json": {}, "modules.json": modules, POOLING: {"pooling_mode": "mean"}, **configs}
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))


def embed(folder, dimensions=None):
    return PoolingHead(ModelFiles(str(folder), None), 4, torch.device("cpu"))(HIDDEN_STATES, dimensions)


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ({POOLING: {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}}, torch.cat([FIRST, MEAN])),
        ({POOLING: {"pooling_mode": ["mean", "cls"]}}, torch.cat([MEAN, FIRST])),
        ({POOLING: {"pooling_mode": "lasttoken", "include_prompt": False}}, HIDDEN_STATES[-1]),
        ({MODEL_CONFIG: {"truncate_dim": 3}}, MEAN[:3]),
    ],
)
def test_each_spelling_of_a_pooling(tmp_path, configs, expected):
    save_modules(tmp_path, [], configs)
    torch.testing.assert_close(embed(tmp_path), expected)


@pytest.mark.parametrize(("class_names", "expected"), [([], MEAN[:2]), (["Normalize"], MEAN[:2] / MEAN[:2].norm())])
def test_only_a_unit_vector_is_normalized_after_it_is_cut(tmp_path, class_names, expected):
    save_modules(tmp_path, class_names, {})
    torch.testing.assert_close(embed(tmp_path, dimensions=2), expected)


def test_dense_layers_and_a_normalization_run_in_their_order(tmp_path):
    torch.manual_seed(0)
    layers = {"2_Dense": torch.nn.Linear(4, 6), "4_Dense": torch.nn.Linear(6, 3, bias=False)}
    last_config = {"out_features": 3, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    configs = {DENSE: {"out_features": 6}, "4_Dense/config.json": last_config}
    save_modules(tmp_path, ["Dense", "Normalize", "Dense"], configs)
    for path, layer in layers.items():
        save_file(layer.state_dict(prefix="linear."), tmp_path / path / "model.safetensors")
    middle = layers["2_Dense"](MEAN).tanh()
    torch.testing.assert_close(embed(tmp_path), layers["4_Dense"](middle / middle.norm()))

    save_file(torch.nn.Linear(5, 6).state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    with pytest.raises(FatalError, match=r"2_Dense/model.safetensors .* \(6, 4\)"):
        embed(tmp_path)


@pytest.mark.parametrize(
    ("class_names", "configs", "cause"),
    [
        (["LayerNorm"], {}, "LayerNorm"),
        ([], {POOLING: {"pooling_mode_weightedmean_tokens": True}}, "weightedmean"),
        ([], {"modules.json": [{"type": "Pooling", "path": "../other"}]}, "outside the model's folder"),
        ([], {"sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}}}, "message"),
        (["Dense"], {DENSE: {"out_features": 2, "use_residual": True}}, "use_residual"),
        (["Dense"], {DENSE: {"out_features": 2, "activation_function": "mine.Tanh"}}, "mine.Tanh"),
        (["Dense"], {DENSE: {"out_features": 2}}, "has no 2_Dense/model.safetensors"),
    ],
)
def test_what_would_give_another_vector_is_refused(tmp_path, class_names, configs, cause):
    save_modules(tmp_path, class_names, configs)
    with pytest.raises(FatalError, match=cause):
        embed(tmp_path)
