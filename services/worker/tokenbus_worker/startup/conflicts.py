"""Refusing the settings that a model rules out. Configs and tokenizers decide, so no weights are downloaded first."""

from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.models.config import DecoderConfig
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.limits import requested_graph_sizes, resolve_batch_limits
from tokenbus_worker.weights.quantization.formats import choose_format

# As defaults for all of a server's models, these are meant for those that generate.
CACHE_AND_DECODE_FIELDS = {
    "kv_cache_tokens",
    "kv_cache_dtype",
    "swap_space",
    "disk_cache",
    "phase",
    "cuda_graphs",
    "cuda_graph_tokens",
    "speculate",
}


def check_model_supports_settings(name: str, config: ModelConfig, settings: WorkerSettings) -> None:
    """For the target model and the draft model alike. `name` is what a message calls the model."""
    # This also refuses a format that is not served.
    quant_type = _describe_quantization(config.quantization_config) if config.quantization_config else None
    if settings.quantize and quant_type:
        raise FatalError(f"--quantize is for ordinary weights, and those of {name} are {quant_type}")
    if settings.speculate and config.recurrent:
        raise FatalError(
            f"--speculate cannot be used with {name}, a recurrent model, whose state cannot take a draft back"
        )
    if not config.has_attention:
        raise FatalError(f"{name} cannot be served: it has no attention layer, and only hybrid recurrent models can be")
    if not isinstance(config, DecoderConfig):
        is_set_by_flag = {
            "--cuda-graphs": bool(requested_graph_sizes(settings)),
            "--cuda-graph-tokens": bool(settings.cuda_graph_tokens),
            "--deterministic": settings.deterministic,
        }
        refuse_set_flags(is_set_by_flag, f"{name}, which runs on transformers' modelling code")


def refuse_set_flags(is_set_by_flag: dict[str, bool], obstacle: str) -> None:
    for flag, is_set in is_set_by_flag.items():
        if is_set:
            raise FatalError(f"{flag} cannot be used with {obstacle}")


def _describe_quantization(quantization_config: dict[str, Any]) -> str:
    if quantization_config.get("quant_method") == "gguf":
        return ", ".join(quantization_config.get("types", ["gguf"]))
    return choose_format(quantization_config).quant_type


def check_same_vocabulary(target_name: str, target: ModelFiles, draft: ModelFiles) -> None:
    """Added tokens may differ. A GGUF file lists them among the others, and a tokenizer.json need not."""
    tokenizers = [read_tokenizer(target), read_tokenizer(draft)]
    added_ids = {token_id for tokenizer in tokenizers for token_id in tokenizer.get_added_tokens_decoder()}
    target_vocab, draft_vocab = (
        {token: token_id for token, token_id in tokenizer.get_vocab().items() if token_id not in added_ids}
        for tokenizer in tokenizers
    )
    if draft_vocab != target_vocab:
        raise FatalError(f"--draft-model {draft.source} has another vocabulary than {target_name}")


def check_embedding_settings(welcome: Welcome, context: WorkerContext) -> None:
    settings = context.settings
    max_batch_tokens = resolve_batch_limits(welcome, context).max_batch_tokens
    is_set_by_flag = {
        "--tensor-parallel": context.parallel_group.world_size > 1,
        "--load-format random": welcome.model.random_weights,
        "--kv-cache-tokens": settings.kv_cache_tokens is not None,
        "--cuda-graphs": settings.cuda_graphs is not None,
        "--cuda-graph-tokens": settings.cuda_graph_tokens is not None,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--swap-space": settings.swap_space > 0,
        "--disk-cache": settings.disk_cache is not None,
        "--phase": settings.phase != "both",
        "--speculate": bool(settings.speculate),
        "so small a --max-batch-tokens": max_batch_tokens < welcome.model.max_input_tokens,
    }
    for name in context.inherited_fields & CACHE_AND_DECODE_FIELDS:
        del is_set_by_flag[f"--{name.replace('_', '-')}"]
    refuse_set_flags(is_set_by_flag, "an embedding model")
