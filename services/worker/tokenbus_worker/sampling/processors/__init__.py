"""The steps that change logits ahead of sampling, in their order."""

from tokenbus_common.settings import SharedSettings
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.sampling.processors import bias, penalties
from tokenbus_worker.sampling.processors.grammar import grammar
from tokenbus_worker.sampling.processors.interface import LogitsProcessor
from tokenbus_worker.sampling.processors.watermark import watermark


def logits_steps(settings: SharedSettings, backend: Backend) -> list[LogitsProcessor]:
    marking = watermark(settings.watermark_gamma, settings.watermark_delta)
    return [bias.LOGIT_BIAS, penalties.PENALTIES, marking, bias.MIN_TOKENS, grammar(backend)]
