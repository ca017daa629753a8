"""From a worker's settings to the loader of a checkpoint: its dtype, its backend and its quantization."""

import torch

from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends import open_backend
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.weights.checkpoint import Checkpoint


def requested_dtype(settings: WorkerSettings) -> torch.dtype | None:
    """None leaves the choice to the checkpoint."""
    return None if settings.dtype == "auto" else getattr(torch, settings.dtype)


def open_weight_loader(checkpoint: Checkpoint, model_info: ModelInfo, context: WorkerContext) -> WeightLoader:
    settings = context.settings
    backend_name = "reference" if settings.disable_custom_kernels else settings.backend
    backend = open_backend(backend_name, context.device, checkpoint.dtype, settings.deterministic)
    if settings.deterministic and not backend.is_batch_invariant:
        raise FatalError(
            f"--deterministic cannot be used with the {backend.name} backend, which is not batch-invariant"
        )
    return WeightLoader(
        checkpoint=checkpoint,
        backend=backend,
        parallel_group=context.parallel_group,
        device=context.device,
        max_seq_len=model_info.max_total_tokens,
        quantize=settings.quantize,
    )
