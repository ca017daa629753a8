"""Reading a model's ModelInfo from its files and the settings."""

from pydantic import ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.model.adapter_files import read_adapters
from tokenbus_common.model.adapter_ranks import resolve_rank_limits
from tokenbus_common.model.config import ContextLength, read_context_length
from tokenbus_common.model.embedding_config import (
    TRANSFORMER_CONFIG,
    check_has_one_label,
    check_is_no_encoder,
    max_input_length,
)
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.generation_config import read_sampling_defaults
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import ModelSettings


def read_model_info(files: ModelFiles, name: str, settings: ModelSettings) -> ModelInfo:
    """What the scheduler tells every member. `name` is the served name, unless the settings give one."""
    name = settings.served_model_name or name
    random_weights = settings.load_format == "random"
    context = _context_length(files, name, settings)
    max_total_tokens = _max_total_tokens(context, settings)
    if not random_weights and not files.has_tokenizer():
        raise FatalError(f"{name} has no tokenizer.json{files.gguf_hint()}")
    adapters = read_adapters(settings.lora_adapters, name, settings.download_dir) if settings.lora_adapters else []
    rank_limits = resolve_rank_limits(settings)
    has_local_weights = not random_weights and not files.commit
    generation_config = files.json("generation_config.json") if settings.generation_config == "auto" else {}
    takes_images = settings.max_images and not random_weights and not files.is_embedding_model()
    vision = files.vision_config() if takes_images else None
    if settings.max_image_tokens and not (vision and vision.family == "qwen3_vl"):
        raise FatalError(f"--max-image-tokens is for models whose images have no fixed size, and {name} is none")
    try:
        return ModelInfo(
            name=name,
            source=files.source,
            commit=files.commit,
            snapshot=str(files.folder) if files.commit else None,
            fingerprint=files.fingerprint(),
            weights_digest=files.weights_digest() if has_local_weights else None,
            hub_digest=files.hub_digest(),
            random_weights=random_weights,
            vocab_size=files.config().get("vocab_size", "missing"),
            eos_token_ids=files.eos_token_ids(),
            max_input_tokens=settings.max_input_tokens or max_total_tokens - 1,
            max_total_tokens=max_total_tokens,
            is_embedding_model=files.is_embedding_model(),
            is_reranker=files.is_reranker(),
            chat_template=settings.chat_template.read_text("utf-8-sig") if settings.chat_template else None,
            tool_call_format=settings.tool_call_format,
            sampling_defaults=read_sampling_defaults(generation_config),
            rope=context.rope_overrides,
            adapters=adapters,
            max_images=settings.max_images if vision else 0,
            max_image_tokens=settings.max_image_tokens,
            max_loras=settings.max_loras or 0,
            max_lora_rank=rank_limits.linear,
            max_expert_lora_rank=rank_limits.expert,
        )
    except (OSError, UnicodeError) as error:
        raise FatalError(f"cannot read a file of {name}: {error}") from None
    except ValidationError as error:
        raise FatalError(f"the {files.config_name} of {name} is broken: {explain(error)}") from None


def _context_length(files: ModelFiles, name: str, settings: ModelSettings) -> ContextLength:
    if not files.is_embedding_model():
        check_is_no_encoder(name, files.config())
        return read_context_length(name, files.config(), settings)
    if settings.max_loras:
        raise FatalError("--max-loras cannot be used with an embedding model")
    if settings.lora_adapters or settings.rope_factor:
        flag = "--lora-adapters" if settings.lora_adapters else "--rope-factor"
        raise FatalError(f"{flag} cannot be used with an embedding model")
    if files.is_reranker():
        check_has_one_label(name, files.config())
    max_positions = read_context_length(name, files.config(), settings).default
    max_input_tokens = max_input_length(
        max_positions, files.config(), files.json(TRANSFORMER_CONFIG), files.json("tokenizer_config.json")
    )
    length = max_input_tokens + 1  # the vector counts as a reply of one token
    return ContextLength(default=length, maximum=length)


def _max_total_tokens(context: ContextLength, settings: ModelSettings) -> int:
    max_total_tokens = settings.max_total_tokens or context.default
    if max_total_tokens > context.maximum:
        raise FatalError(
            f"--max-total-tokens is {max_total_tokens}, but the model's context length is {context.maximum}"
        )
    if (settings.max_input_tokens or 0) >= max_total_tokens:
        raise FatalError(f"--max-input-tokens must be less than --max-total-tokens, which is {max_total_tokens}")
    return max_total_tokens
