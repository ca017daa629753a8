"""The registry of model families, by the `model_type` in config.json."""

from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.models import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from tokenbus_worker.models.config import DecoderConfig
from tokenbus_worker.models.interface import ModelConfig

FAMILIES: dict[str, type[DecoderConfig]] = {
    "deepseek_v3": deepseek_v3.DeepseekV3Config,
    "gemma3_text": gemma3.Gemma3Config,
    "gemma4_text": gemma4.Gemma4Config,
    "glm4_moe": glm4_moe.Glm4MoeConfig,
    "gpt2": gpt2.Gpt2Config,
    "gpt_oss": gpt_oss.GptOssConfig,
    "granite": granite.GraniteConfig,
    "granitemoe": granite.GraniteMoeConfig,
    "granitemoehybrid": granite_hybrid.GraniteHybridConfig,
    "granitemoeshared": granite.GraniteMoeSharedConfig,
    "lfm2": lfm2.Lfm2Config,
    "llama": llama.LlamaConfig,
    "ministral3": ministral3.Ministral3Config,
    "mistral": mistral.MistralConfig,
    "mixtral": mixtral.MixtralConfig,
    "phi3": phi3.Phi3Config,
    "qwen2": qwen2.Qwen2Config,
    "qwen3": qwen3.Qwen3Config,
    "qwen3_5_moe_text": qwen3_5_moe.Qwen35MoeConfig,
    "qwen3_5_text": qwen3_5.Qwen35Config,
    "qwen3_moe": qwen3_moe.Qwen3MoeConfig,
    "smollm3": smollm3.SmolLm3Config,
}
# For text, the three axes of Qwen3-VL's M-RoPE have the same position, so it is Qwen3's rope.
MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3", "qwen3_vl_text": "qwen3"}


def family_of(model_type: str) -> type[DecoderConfig] | None:
    return FAMILIES.get(MODEL_TYPE_ALIASES.get(model_type, model_type))


def read_model_config(
    files: ModelFiles, rope_overrides: dict[str, Any] | None = None, trust_remote_code: bool = False
) -> ModelConfig:
    """The config of the model's built-in family, or else of the transformers fallback.

    `rope_overrides` holds the rope parameters that --rope-scaling and --rope-factor set.
    """
    raw_config = files.config()
    model_type = str(raw_config.get("model_type"))
    use_remote_code = trust_remote_code and "AutoModelForCausalLM" in str(raw_config.get("auto_map"))
    try:
        if family := family_of(model_type):
            if use_remote_code:
                log.info(
                    "tokenbus's own family serves this model, and not the repository's code", model_type=model_type
                )
            return family.model_validate(raw_config, context=rope_overrides)

        # This import is late because importing transformers would double the start-up time of a built-in family.
        from tokenbus_worker.models.transformers_fallback import read_transformers_config

        return read_transformers_config(files, rope_overrides or {}, use_remote_code)
    except ValidationError as error:
        raise FatalError(f"the {files.config_name} of {files.source} cannot be served: {explain(error)}") from None
