"""The model families, by the `model_type` of their config.json."""

from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.models import gemma3, gpt2, lfm2, llama, mistral, mixtral, phi3, qwen2, qwen3, qwen3_5, qwen3_moe
from tokenbus_worker.models.interface import ModelConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "gemma3_text": gemma3.Gemma3,
    "gpt2": gpt2.Gpt2,
    "lfm2": lfm2.Lfm2,
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "mixtral": mixtral.Mixtral,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_5_text": qwen3_5.Qwen35,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
}


def read_model_config(
    files: ModelFiles, rope_flags: dict[str, Any] | None = None, trust_remote_code: bool = False
) -> ModelConfig:
    raw = files.config()
    kind = str(raw.get("model_type"))
    own_code = trust_remote_code and "AutoModelForCausalLM" in str(raw.get("auto_map"))
    try:
        if kind in FAMILIES:
            if own_code:
                log.info("tokenbus's own family serves this model, and not the repository's code", model_type=kind)
            return FAMILIES[kind].model_validate(raw, context=rope_flags)
        from tokenbus_worker.models.transformers_fallback import (
            borrow,  # importing transformers would double a start-up
        )

        return borrow(files, rope_flags or {}, own_code)
    except ValidationError as error:
        raise FatalError(f"the config.json of {files.source} cannot be served: {explain(error)}") from None
