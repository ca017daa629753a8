"""Finding a model's modelling code, running it without weights, and refusing what its form rules out."""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles

LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
SETTINGS = {
    "is_encoder_decoder": "an encoder and a decoder",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "attention that is scaled by a row's place in the step",
}


@contextmanager
def refusing(model_type: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # modelling code may raise anything
        cause = str(error) if isinstance(error, FatalError) else f"its code raised {type(error).__name__}: {error}"
        raise FatalError(f"the model_type {model_type} cannot be served: {' '.join(cause.split())}") from error


def find_code(files: ModelFiles, own_code: bool) -> tuple[Any, Any]:
    """The model's class, and its config."""
    # An implementation of attention or of experts may name code on the Hub. The checkpoint undoes quantization.
    raw = {
        name: value
        for name, value in json.loads(json.dumps(files.config()), object_hook=_untagged).items()
        if "_implementation" not in name and name != "quantization_config"
    }
    kind, named = str(raw.get("model_type")), raw.get("auto_map") or {}
    if own_code:
        files.fetch_code("AutoModelForCausalLM")
    if own_code and "AutoConfig" in named:
        config = _own_class(files, named["AutoConfig"]).from_dict(raw)
    elif kind in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[kind].from_dict(raw)
    elif "AutoModelForCausalLM" in named and not own_code:
        raise FatalError("it needs the repository's own code, which only --trust-remote-code admits")
    else:
        raise FatalError(f"neither tokenbus nor transformers {transformers.__version__} knows it")
    _check_settings(config)
    if own_code:
        return _own_class(files, named["AutoModelForCausalLM"]), config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FatalError("transformers has no causal language model for it")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _untagged(value: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _own_class(files: ModelFiles, reference: str) -> Any:
    return get_class_from_dynamic_module(reference, str(files.folder), local_files_only=True)


def _check_settings(config: Any) -> None:
    for name, meaning in SETTINGS.items():
        if getattr(config, name, None):
            raise FatalError(f"it has {meaning} ({name})")


def make_skeleton(model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Parameters are on the meta device. Buffers are real, since no checkpoint has those that the code computes."""

    def to_meta(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        return value if value.is_meta else nn.Parameter(value.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):
        model = model_class._from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    _check_form(model)
    return model.eval()


def _check_form(model: Any) -> None:
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise FatalError("it has recurrent or convolutional state")
    if others := set(getattr(model.config, "layer_types", None) or ()) - LAYER_TYPES:
        raise FatalError(f"its layer_types include {min(others)}")
    if getattr(model, "_is_stateful", False):
        raise FatalError("it has recurrent state")
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        raise FatalError("it has attention sinks")
    sources = {type(module).__module__ for module in model.modules()}
    names = {name for source in sources for name in vars(sys.modules[source])}
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        alibi = "it has ALiBi, and " if any("alibi" in name for name in names) else ""
        raise FatalError(f"{alibi}its code does not use transformers' attention interface")
