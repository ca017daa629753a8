"""Finding a model's config class and model class, in transformers or in the repository's remote code."""

import json
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json
from tokenbus_common.model.files import ModelFiles

UNSUPPORTED_SETTINGS = {
    "is_encoder_decoder": "an encoder and a decoder",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "attention that is scaled by a row's place in the step",
}


def load_hf_config(files: ModelFiles, use_remote_code: bool) -> Any:
    """The model's config.json as a PreTrainedConfig. Any remote code must have been downloaded."""
    settings = _read_settings(files)
    model_type = str(settings.get("model_type"))
    auto_map = settings.get("auto_map") or {}
    if use_remote_code and "AutoConfig" in auto_map:
        config_class = _import_remote_class(files, auto_map["AutoConfig"])
    elif model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
    elif "AutoModelForCausalLM" in auto_map and not use_remote_code:
        raise FatalError("it needs the repository's own code, which only --trust-remote-code admits")
    else:
        raise FatalError(f"neither tokenbus nor transformers {transformers.__version__} knows it")

    hf_config = config_class.from_dict(settings)
    for name, description in UNSUPPORTED_SETTINGS.items():
        if getattr(hf_config, name, None):
            raise FatalError(f"it has {description} ({name})")
    return hf_config


def resolve_model_class(files: ModelFiles, hf_config: Any, use_remote_code: bool) -> Any:
    """The class that AutoModelForCausalLM would choose."""
    if use_remote_code:
        return _import_remote_class(files, files.config()["auto_map"]["AutoModelForCausalLM"])
    if type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FatalError("transformers has no causal language model for it")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]


def _read_settings(files: ModelFiles) -> Json:
    """A deep copy of config.json, without the settings that transformers must not act on."""
    settings: Json = json.loads(json.dumps(files.config()), object_hook=_decode_special_float)
    settings.pop("quantization_config", None)  # The checkpoint reads the quantized layers itself.
    # A setting that chooses an implementation of attention or of experts may name code on the Hub.
    return {name: value for name, value in settings.items() if "_implementation" not in name}


def _decode_special_float(value: Json) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _import_remote_class(files: ModelFiles, class_reference: str) -> Any:
    return get_class_from_dynamic_module(class_reference, str(files.folder), local_files_only=True)
