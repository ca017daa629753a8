"""Instantiating a transformers model without its weights, and refusing the architectures that cannot be served."""

import copy
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tokenbus_common.errors import FatalError

SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}


def build_skeleton(model_class: Any, hf_config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The model with its parameters on the meta device.

    The buffers are real, because the modelling code computes some that no checkpoint stores.
    """
    with parameters_on_meta():
        hf_model = model_class._from_config(
            copy.deepcopy(hf_config), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    _check_layers(hf_model)
    _check_uses_attention_interface(hf_model)
    return hf_model.eval()


def parameters_on_meta() -> AbstractContextManager[object]:
    return register_module_parameter_registration_hook(_move_to_meta)


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    if parameter.is_meta:
        return parameter
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def _check_layers(hf_model: Any) -> None:
    if any(isinstance(module, nn.Conv1d) for module in hf_model.modules()):
        raise FatalError("it has recurrent or convolutional state")
    layer_types = getattr(hf_model.config, "layer_types", None) or ()
    unsupported_types = set(layer_types) - SUPPORTED_LAYER_TYPES
    if unsupported_types:
        raise FatalError(f"its layer_types include {min(unsupported_types)}")
    if getattr(hf_model, "_is_stateful", False):
        raise FatalError("it has recurrent state")
    if any(name.endswith(".sinks") for name, _ in hf_model.named_parameters()):
        raise FatalError("it has attention sinks")


def _check_uses_attention_interface(hf_model: Any) -> None:
    """Modelling code that uses the interface imports ALL_ATTENTION_FUNCTIONS."""
    python_modules = {type(module).__module__ for module in hf_model.modules()}
    global_names: set[str] = set()
    for python_module in python_modules:
        global_names.update(vars(sys.modules[python_module]))
    if "ALL_ATTENTION_FUNCTIONS" in global_names:
        return
    if any("alibi" in name for name in global_names):
        raise FatalError("it has ALiBi, and its code does not use transformers' attention interface")
    raise FatalError("its code does not use transformers' attention interface")
