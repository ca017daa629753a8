"""From an encoder's hidden states to an embedding: the modules that a sentence-transformers model lists after it."""

import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.model.embedding_config import MODEL_CONFIG, TRANSFORMER_CONFIG
from tokenbus_common.model.files import SINGLE_WEIGHT_FILE, ModelFiles

Layer = Callable[[Tensor], Tensor]
Config = TypeVar("Config", bound=BaseModel)

# Each takes [num_tokens, hidden_size] to [hidden_size].
POOLERS: dict[str, Layer] = {
    "cls": lambda hidden_states: hidden_states[0],
    "max": lambda hidden_states: hidden_states.amax(0),
    "mean": lambda hidden_states: hidden_states.mean(0),
    "mean_sqrt_len_tokens": lambda hidden_states: hidden_states.sum(0) / len(hidden_states) ** 0.5,
    "lasttoken": lambda hidden_states: hidden_states[-1],
}
# Older configs have a flag for each mode, and the results are concatenated in this order.
MODE_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str, Layer] = {
    "GELU": F.gelu,
    "Identity": lambda x: x,
    "ReLU": F.relu,
    "Sigmoid": torch.sigmoid,
    "SiLU": F.silu,
    "Tanh": torch.tanh,
}


class _ModelConfig(BaseModel):
    truncate_dim: PositiveInt | None = None


class _TransformerConfig(BaseModel):
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    # With the modality "message", sentence-transformers would put every text through a chat template.
    modality_config: dict[Literal["text"], object] | None = None


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        return [mode for flag, mode in MODE_BY_FLAG.items() if getattr(self, flag, False)] or ["mean"]


class _DenseConfig(BaseModel):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    use_residual: Literal[False] = False


class PoolingHead:
    """A Pooling module, and then any Dense and Normalize modules. It refuses a model that has any other."""

    def __init__(self, files: ModelFiles, hidden_size: int, device: torch.device) -> None:
        _read_config(files, TRANSFORMER_CONFIG, _TransformerConfig)
        truncate_dim = _read_config(files, MODEL_CONFIG, _ModelConfig).truncate_dim
        pooling_path, later_modules = _read_modules(files)
        pooling_config = _read_pooling_config(files, pooling_path)
        self.include_prompt = pooling_config.include_prompt
        self._poolers = [POOLERS[mode] for mode in pooling_config.modes()]
        self._layers: list[Layer] = []
        width = len(self._poolers) * hidden_size
        for class_name, path in later_modules:
            if class_name == "Normalize":
                self._layers.append(lambda embedding: F.normalize(embedding, dim=0))
            else:
                dense = _Dense(files, path, in_features=width, device=device)
                self._layers.append(dense)
                width = dense.out_features
        self.dimensions = min(width, truncate_dim or width)
        self._ends_normalized = bool(later_modules) and later_modules[-1][0] == "Normalize"

    def __call__(self, hidden_states: Tensor, dimensions: int | None = None) -> Tensor:
        """Takes one text's [num_tokens, hidden_size], in fp32. A unit vector stays one when cut to `dimensions`."""
        embedding = torch.cat([pooler(hidden_states) for pooler in self._poolers])
        for layer in self._layers:
            embedding = layer(embedding)
        embedding = embedding[: dimensions or self.dimensions]
        is_cut_by_request = len(embedding) < self.dimensions
        return F.normalize(embedding, dim=0) if is_cut_by_request and self._ends_normalized else embedding


class _Dense:
    def __init__(self, files: ModelFiles, path: str, in_features: int, device: torch.device) -> None:
        config = _read_config(files, f"{path}/config.json", _DenseConfig)
        self.out_features = config.out_features
        package, _, class_name = config.activation_function.rpartition(".")
        if not package.startswith("torch.") or class_name not in ACTIVATIONS:
            raise FatalError(f"{files.source} has the activation {config.activation_function}, which is not supported")
        self._activation = ACTIVATIONS[class_name]

        name = f"{path}/{SINGLE_WEIGHT_FILE}"
        try:
            tensors = load_file(files.weight_file(name))
        except (OSError, SafetensorError) as error:
            raise FatalError(f"cannot read {name} of {files.source}: {error}") from None
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (config.out_features, in_features)}
        if config.bias:
            shapes["linear.bias"] = (config.out_features,)
        if {key: tuple(tensor.shape) for key, tensor in tensors.items()} != shapes:
            raise FatalError(f"{name} of {files.source} must hold exactly these tensors: {shapes}")
        self._weight = tensors["linear.weight"].to(device, torch.float32, copy=True)
        self._bias = tensors["linear.bias"].to(device, torch.float32, copy=True) if config.bias else None

    def __call__(self, embedding: Tensor) -> Tensor:
        return self._activation(F.linear(embedding, self._weight, self._bias))


def _read_modules(files: ModelFiles) -> tuple[str, list[tuple[str, str]]]:
    """The path of the Pooling module, and the class name and path of each module after it."""
    try:
        entries = json.loads((files.folder / "modules.json").read_bytes())
        modules = [(entry["type"].rpartition(".")[2], str(entry["path"])) for entry in entries]
        pooling_index = [class_name for class_name, _ in modules].index("Pooling")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FatalError(f"the modules.json of {files.source} is broken, or names no Pooling") from None
    for index, (class_name, path) in enumerate(modules):
        supported = ("Transformer",) if index < pooling_index else ("Dense", "Normalize")
        if index != pooling_index and class_name not in supported:
            raise FatalError(f"{files.source} has {class_name} as its module {index}, which is not supported")
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            raise FatalError(f"the modules.json of {files.source} names {path}, which is outside the model's folder")
    return modules[pooling_index][1], modules[pooling_index + 1 :]


def _read_pooling_config(files: ModelFiles, path: str) -> _PoolingConfig:
    name = f"{path}/config.json"
    if not files.json(name):
        raise FatalError(f"{files.source} has no {name}, which its modules.json calls for")
    config = _read_config(files, name, _PoolingConfig)
    if unsupported := set(config.modes()) - POOLERS.keys():
        raise FatalError(f"{files.source} has the pooling {min(unsupported)}, which is not supported")
    return config


def _read_config(files: ModelFiles, name: str, config_class: type[Config]) -> Config:
    try:
        return config_class.model_validate(files.json(name))
    except ValidationError as error:
        raise FatalError(f"the {name} of {files.source} cannot be served: {explain(error)}") from None
