"""Building the runner of an embedding model or a reranker, on tokenbus's own kernels where it has the model's code."""

from dataclasses import replace

from pydantic import ValidationError

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models import family_of
from tokenbus_worker.models.bert import Bert, BertConfig
from tokenbus_worker.models.config import DecoderConfig
from tokenbus_worker.runner.embedding.native_encoder import NativeEncoder
from tokenbus_worker.runner.embedding.pooling import PoolingHead
from tokenbus_worker.runner.embedding.runner import EmbeddingRunner, Encoder, RelevanceHead
from tokenbus_worker.runner.embedding.transformers_encoder import TransformersEncoder
from tokenbus_worker.startup.conflicts import refuse_set_flags
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.selfcheck import check_encoder_kernels, check_kernels
from tokenbus_worker.startup.weight_loader import open_weight_loader, requested_dtype
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint

EMBEDDING_TENSORS = ("embeddings.word_embeddings.weight", "model.embed_tokens.weight")


def build_embedding_runner(
    files: ModelFiles, model_info: ModelInfo, context: WorkerContext
) -> tuple[EmbeddingRunner, str]:
    """Also returns what the model runs on: a backend's name, or "transformers"."""
    settings = context.settings
    encoder: Encoder
    config = _native_config(files)
    if config and (checkpoint := _native_checkpoint(files, settings)):
        loader = replace(open_weight_loader(checkpoint, model_info, context), has_lm_head=False)
        encoder = _build_native_encoder(config, loader, model_info.is_reranker)
        runs_on = loader.backend.name
    else:
        is_set_by_flag = {
            "--quantize": bool(settings.quantize),
            "--backend": settings.backend not in (None, "reference"),
            "--deterministic": settings.deterministic,
        }
        refuse_set_flags(is_set_by_flag, f"{model_info.name}, which runs on transformers' modelling code")
        encoder = TransformersEncoder(files, context.device.place, settings.dtype, context.source.trust_remote_code)
        runs_on = "transformers"
    if model_info.is_reranker:
        return EmbeddingRunner(encoder, RelevanceHead(), context.device), runs_on
    head = PoolingHead(files, encoder.hidden_size, context.device.place)
    return EmbeddingRunner(encoder, head, context.device), runs_on


def _native_config(files: ModelFiles) -> BertConfig | DecoderConfig | None:
    """None for a model that is left to transformers, which may serve a setting that the code here does not."""
    raw_config = files.config()
    if "auto_map" in raw_config or "quantization_config" in raw_config:
        return None
    family = family_of(str(raw_config.get("model_type")))
    try:
        if family is None:
            return BertConfig.model_validate(raw_config)
        is_plain_decoder = raw_config.get("is_causal", True) and not files.is_reranker()
        return family.model_validate(raw_config) if is_plain_decoder else None
    except ValidationError:
        return None


def _native_checkpoint(files: ModelFiles, settings: WorkerSettings) -> SafetensorsCheckpoint | None:
    """None for a model that was saved inside another module, whose tensors have other names."""
    checkpoint = SafetensorsCheckpoint(files.weight_files(), requested_dtype(settings))
    return checkpoint if any(checkpoint.has(name) for name in EMBEDDING_TENSORS) else None


def _build_native_encoder(config: BertConfig | DecoderConfig, loader: WeightLoader, is_reranker: bool) -> NativeEncoder:
    has_own_kernels = loader.backend.name != "reference"
    if isinstance(config, BertConfig):
        if has_own_kernels:
            check_encoder_kernels(config, loader)
        return NativeEncoder(Bert(config, loader, has_classifier=is_reranker), config.hidden_size, loader.device)
    if has_own_kernels:
        check_kernels(config, loader)
    return NativeEncoder(config.build(loader), config.hidden_size, loader.device)
