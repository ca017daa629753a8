"""Whether a worker decodes speculatively when --speculate is not given."""

from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.models.config import DecoderConfig
from tokenbus_worker.models.interface import ModelConfig

DEFAULT_MAX_DRAFT_TOKENS = 4


def resolve_max_draft_tokens(settings: WorkerSettings, config: ModelConfig, backend: Backend) -> int:
    """Drafts are on by default where they cannot change the text, which transformers' code does not promise."""
    if settings.speculate is not None:
        return settings.speculate
    is_native = isinstance(config, DecoderConfig)
    is_measured_to_gain = isinstance(backend, CpuBackend)
    return DEFAULT_MAX_DRAFT_TOKENS if is_measured_to_gain and is_native and not config.recurrent else 0
