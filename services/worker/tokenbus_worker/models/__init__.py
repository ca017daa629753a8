"""The registry of model families, by the `model_type` in config.json."""

from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.models import gemma3, gpt2, lfm2, llama, mistral, mixtral, phi3, qwen2, qwen3, qwen3_5, qwen3_moe
from tokenbus_worker.models.interface import ModelConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "gemma3_text": gemma3.Gemma3Config,
    "gpt2": gpt2.Gpt2Config,
    "lfm2": lfm2.Lfm2Config,
    "llama": llama.LlamaConfig,
    "mistral": mistral.MistralConfig,
    "mixtral": mixtral.MixtralConfig,
    "phi3": phi3.Phi3Config,
    "qwen2": qwen2.Qwen2Config,
    "qwen3": qwen3.Qwen3Config,
    "qwen3_5_text": qwen3_5.Qwen35Config,
    "qwen3_moe": qwen3_moe.Qwen3MoeConfig,
}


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
        if model_type in FAMILIES:
            if use_remote_code:
                log.info(
                    "tokenbus's own family serves this model, and not the repository's code", model_type=model_type
                )
            return FAMILIES[model_type].model_validate(raw_config, context=rope_overrides)

        # This import is late because importing transformers would double the start-up time of a built-in family.
        from tokenbus_worker.models.transformers_fallback import read_transformers_config

        return read_transformers_config(files, rope_overrides or {}, use_remote_code)
    except ValidationError as error:
        raise FatalError(f"the {files.config_name} of {files.source} cannot be served: {explain(error)}") from None
