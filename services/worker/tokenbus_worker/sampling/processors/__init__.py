"""The logits processors, which change logits before sampling."""

from tokenbus_common.settings import SharedSettings
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.bad_words import BadWordsProcessor
from tokenbus_worker.sampling.processors.bias import LogitBiasProcessor, MinTokensProcessor
from tokenbus_worker.sampling.processors.grammar import GrammarProcessor
from tokenbus_worker.sampling.processors.interface import LogitsProcessor
from tokenbus_worker.sampling.processors.penalties import PenaltiesProcessor
from tokenbus_worker.sampling.processors.watermark import WatermarkProcessor


def build_logits_processors(settings: SharedSettings, device: Device, backend: Backend) -> list[LogitsProcessor]:
    """All processors, in the order in which they apply."""
    return [
        LogitBiasProcessor(device),
        PenaltiesProcessor(device),
        WatermarkProcessor(device, gamma=settings.watermark_gamma, delta=settings.watermark_delta),
        BadWordsProcessor(device),
        MinTokensProcessor(device),
        GrammarProcessor(device, backend),
    ]
